// What one update sends and computes on a rank, and an estimate of how long that takes. It counts the
// products and attention, takes the routing to be even, and knows nothing of any kernel's efficiency.
#pragma once

#include "dist/mesh.h"
#include "src/engine/workload.h"
#include "src/model/model.h"

namespace upcast {

struct UpdateCost {
  struct Traffic {
    int64_t bytes = 0;
    double seconds = 0;
  };
  double compute_seconds = 0;
  Traffic gathered;            // the sizes of the units, as gathered_bytes counts them
  Traffic reduced;             // the sizes of the gradients that have replicas
  Traffic exchanged;           // what leaves the rank for experts, and on the way back from them
  double exposed_seconds = 0;  // of the traffic, that which no other micro-batch's compute can hide

  // If traffic and compute overlap as far as they can, and if they do not overlap at all.
  double least_seconds() const { return std::max(compute_seconds + exposed_seconds, wire_seconds()); }
  double most_seconds() const { return compute_seconds + wire_seconds(); }
  double wire_seconds() const { return gathered.seconds + reduced.seconds + exchanged.seconds; }
};

// What the memory plan makes of an update.
struct UpdateShape {
  dist::MeshShape mesh;
  std::vector<dist::PlacedUnit> units;
  int64_t rounds = 1;
  int64_t micro_batches = 1;  // of each adapter set
  bool recompute = false;
  bool hides_exchange = false;
  int64_t common_gradients = 0;  // values, over the sets that train
  int64_t divided_gradients = 0;
};

UpdateCost update_cost(const Model& model, const Hardware& hardware, const Workload& workload,
                       const UpdateShape& shape);

}  // namespace upcast
