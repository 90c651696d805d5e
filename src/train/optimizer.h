// AdamW on the adapter's flat buffers, with fp32 or 8-bit moments. The moments lie where the values do, or
// each replica owns a range of them, updates that range of the values, and all-gathers the rest (as ZeRO-1
// does).
#pragma once

#include <array>

#include "dist/mesh.h"
#include "src/adapter/parameters.h"
#include "src/checkpoint/checkpoint_writer.h"
#include "src/engine/platform.h"

namespace upcast {

class Optimizer {
 public:
  // Collective. `mesh` has the expert groups of `parameters`.
  Optimizer(const Platform& platform, dist::Mesh& mesh, const Config& config, const Parameters& parameters);

  // Unscales the summed gradients, clips them by their norm, and applies AdamW. It is collective if the
  // moments are sharded over the ranks (parallel.shard_optimizer). It may overwrite the gradients.
  void step(int64_t step, double learning_rate, double loss_scale, double gradient_norm);

  // The moments, parameter by parameter, so that a job with any number of ranks can read them.
  std::vector<SavedTensor> saved() const;
  // Collective. Each replica reads only its share.
  void restore(const Checkpoint& checkpoint);

 private:
  // The state of one region of the flat buffers.
  struct Pool {
    bool is_divided = false;
    dist::Range region;
    dist::Communicator* replicas = nullptr;
    dist::StatePlacement placement = dist::StatePlacement::replicated;  // of the moments
    dist::Range mine;                                // the range of the flat buffers that this rank updates
    std::vector<std::pair<dist::Range, bool>> runs;  // within `mine`; true where weights decay
    std::array<kernels::Moment, 2> moments;          // of `mine`
    // With optimizer.rate_multipliers, fp32 [blocks of `mine`, 1]: the factor on each block's rate, and that
    // times its weight decay. `runs` is then one, without decay.
    at::Tensor rates;
    at::Tensor decays;

    dist::Range share(dist::StatePlacement under) const;
    kernels::Moment part(const kernels::Moment& moment, dist::Range range) const;
  };

  Pool make_pool(dist::Mesh& mesh, Parameters::Region region, bool is_sharded) const;
  void set_rates(Pool& pool) const;
  void step_at_own_rates(const Pool& pool, dist::Range run, const at::Tensor& values,
                         kernels::AdamStep step) const;
  // Calls `visit` with the part within `range` of each tensor that a checkpoint holds for the pool, and with
  // the index of its parameter.
  void for_each_part(const Pool& pool, dist::Range range,
                     const std::function<void(SavedTensor, size_t)>& visit) const;

  const Platform& platform_;
  OptimizerConfig config_;
  const Parameters& parameters_;
  std::vector<Pool> pools_;
};

}  // namespace upcast
