#include "src/engine/update_cost.h"

#include <algorithm>

#include "dist/gather_cache.h"
#include "src/engine/visits.h"

namespace upcast {
namespace {

using dist::Axis;

// Of each all-to-all, with its share of the host's wait for the counts.
constexpr double kExchangeLatency = 50e-6;

class Wires {
 public:
  Wires(const Hardware& hardware, const dist::MeshShape& mesh)
      : speeds_(hardware.speeds.value_or(usual_speeds(hardware.device))),
        node_(hardware.node_size),
        mesh_(mesh) {}

  // One way round a ring. Between nodes, it has the network links of all its ranks on a node.
  double ring_seconds(double bytes, int ranks, int on_node) const {
    const double moved = bytes * (ranks - 1) / ranks;
    return std::max(on_node > 1 ? moved / speeds_.link : 0,
                    ranks > on_node ? moved / (speeds_.network * on_node) : 0);
  }
  double ring_seconds(double bytes, Axis axis) const {
    return ring_seconds(bytes, mesh_.size(axis), on_node(axis));
  }

  // `bytes` are spread evenly over the group, this rank included.
  double all_to_all_seconds(double bytes, Axis axis) const {
    const double each = bytes / mesh_.size(axis);
    return std::max(each * (on_node(axis) - 1) / speeds_.link,
                    each * (mesh_.size(axis) - on_node(axis)) / speeds_.network);
  }

 private:
  int on_node(Axis axis) const {
    return static_cast<int>(
        std::ranges::count_if(mesh_.group(axis, 0), [&](int rank) { return rank < node_; }));
  }

  Speeds speeds_;
  int node_;
  const dist::MeshShape& mesh_;
};

// A frozen product's backward costs as much as its forward, and attention's two and a half times as much.
double flops_per_token(const Model& model, const Workload& workload, bool recompute) {
  double weights = 0;
  for (const Weight& weight : model.layout().weights()) {
    if (weight.request.role == WeightRole::projection && !weight.request.routed)
      weights += static_cast<double>(weight.rows * weight.cols);
  }
  for (const LayerFacts::Experts& layer : model.facts().experts)
    weights += static_cast<double>(layer.chosen * layer.weights);
  double attention = 0;
  for (const LayerFacts::Attention& layer : model.facts().attention) {
    const int64_t keys = workload.longest_example / 2;
    attention +=
        4 * static_cast<double>(layer.width * (layer.window > 0 ? std::min(keys, layer.window) : keys));
  }
  const ModelSpec& spec = model.spec();
  const double head = spec.score ? 0 : 2 * static_cast<double>(spec.vocabulary * spec.table_width);
  const double forward = 2 * weights + attention;
  const double backward = 2 * weights + 2.5 * attention + (recompute ? forward : 0);
  return (workload.training ? forward + backward + 2 * head : forward + head) /
         static_cast<double>(spec.stacks().size());
}

int64_t gathered_per_walk(const Model& model, const Workload& workload, const UpdateShape& shape) {
  std::vector<Task> tasks;
  for (const AdapterSet& set : model.adapters())
    tasks.push_back({.adapter = &set,
                     .mode = workload.training && !set.is_reference ? Mode::training : Mode::evaluation});
  std::vector<int> order;
  for (const Visit& visit : visits_of(model, tasks)) {
    if (visit.unit >= 0) order.push_back(visit.unit);
  }
  return dist::bytes_to_gather(shape.units, std::move(order));
}

}  // namespace

UpdateCost update_cost(const Model& model, const Hardware& hardware, const Workload& workload,
                       const UpdateShape& shape) {
  const Wires wires(hardware, shape.mesh);
  const int64_t sets = std::ranges::count(model.adapters(), false, &AdapterSet::is_reference);
  const int64_t tokens = sets * workload.rank_tokens;
  UpdateCost cost{.compute_seconds = static_cast<double>(tokens) *
                                     flops_per_token(model, workload, shape.recompute) /
                                     hardware.speeds.value_or(usual_speeds(hardware.device)).flops};

  cost.gathered.bytes = shape.rounds * gathered_per_walk(model, workload, shape);
  cost.gathered.seconds = wires.ring_seconds(static_cast<double>(cost.gathered.bytes), Axis::shard);

  if (workload.training && hardware.ranks > 1) {
    const int64_t common = kFloatBytes * shape.common_gradients;
    const int64_t divided =
        shape.mesh.size(Axis::expert_replica) > 1 ? kFloatBytes * shape.divided_gradients : 0;
    cost.reduced = {common + divided,
                    2 * (wires.ring_seconds(static_cast<double>(common), hardware.ranks, hardware.node_size) +
                         wires.ring_seconds(static_cast<double>(divided), Axis::expert_replica))};
  }

  const int ranks = shape.mesh.size(Axis::expert);
  if (ranks == 1) return cost;
  const int64_t transfers = !workload.training ? 2 : shape.recompute ? 6 : 4;
  int64_t bytes = 0;
  for (const LayerFacts::Experts& layer : model.facts().experts) {
    bytes += transfers * tokens * layer.chosen * layer.row_width *
             static_cast<int64_t>(at::elementSize(kernels::activation_dtype(hardware.compute)));
  }
  const int64_t calls = transfers * sets * shape.micro_batches * std::ssize(model.facts().experts);
  cost.exchanged = {bytes / ranks * (ranks - 1),
                    wires.all_to_all_seconds(static_cast<double>(bytes), Axis::expert) +
                        static_cast<double>(calls) * kExchangeLatency};
  if (!shape.hides_exchange) cost.exposed_seconds = cost.exchanged.seconds;
  return cost;
}

}  // namespace upcast
