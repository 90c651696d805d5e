#include "src/train/driver.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>

namespace upcast {
namespace {

std::optional<int> next_unit(std::span<const Visit> later, int current) {
  const auto next = std::ranges::find_if(
      later, [&](const Visit& visit) { return visit.unit >= 0 && visit.unit != current; });
  return next == later.end() ? std::nullopt : std::optional(next->unit);
}

std::string name_of(const Model& model, const Visit& visit) {
  if (visit.kind == Visit::Kind::head) return model.spec().head;
  return model.stages()[visit.index].name + (visit.kind == Visit::Kind::forward ? " forward" : " backward");
}

void count_targets(const Walk& walk, const at::Tensor& targets, const at::Tensor& correct) {
  walk.counts[0].add_(correct.sum());
  if (!walk.stop_tokens.defined()) return;
  const at::Tensor is_end = targets.unsqueeze(1).eq(walk.stop_tokens).any(1);
  walk.counts[1].add_(is_end.sum());
  walk.counts[2].add_(is_end.logical_and(correct).sum());
}

}  // namespace

at::Tensor to_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(tensor.is_cuda()))
      .copy_(tensor, /*non_blocking=*/true);
}

std::vector<Visit> visits_of(const Model& model, bool with_backward) {
  const std::vector<PlacedStage>& stages = model.stages();
  const auto unit_of = [&](const PlacedStage& stage) {
    return model.layout().unit_weights(stage.unit).empty() ? -1 : stage.unit;
  };
  std::vector<Visit> visits;
  visits.reserve(2 * stages.size() + model.head().slices());
  for (size_t i = 0; i < stages.size(); ++i) visits.push_back({Visit::Kind::forward, i, unit_of(stages[i])});
  for (size_t i = 0; i < model.head().slices(); ++i)
    visits.push_back({Visit::Kind::head, i, model.head().unit(i)});
  if (!with_backward) return visits;

  const size_t first = std::ranges::find_if(stages, &PlacedStage::trains) - stages.begin();
  for (size_t i = stages.size(); i-- > first;) {
    visits.push_back({Visit::Kind::backward, i, stages[i].backward_reads_weights ? unit_of(stages[i]) : -1});
  }
  return visits;
}

// One micro-batch's state during a walk.
struct Driver::Lane {
  const MicroBatch* batch = nullptr;
  size_t number = 0;
  OffloadedInputs* offloaded = nullptr;  // shared by the lanes; if set, it has the `hidden` of `inputs`
  Stream stream;                         // the activations on the way up, and their gradients on the way down
  HeadState head;
  Tape tape;
  std::vector<Stream> inputs;  // of the blocks that will be recomputed
};

void Driver::forward(size_t index, bool keep, StagePass pass, Lane& lane) const {
  const PlacedStage& stage = model_.stages()[index];
  if (keep && plan_.recompute && stage.is_block) {
    lane.stream.add_branch();
    lane.inputs.push_back(lane.stream);
    if (lane.offloaded) lane.offloaded->put(index, lane.number, std::exchange(lane.inputs.back().hidden, {}));
  } else if (keep) {
    pass.tape = &lane.tape;
  }
  lane.stream = stage.stage->forward(pass, std::move(lane.stream));
}

void Driver::backward(size_t index, StagePass pass, Lane& lane) const {
  const PlacedStage& stage = model_.stages()[index];
  pass.tape = &lane.tape;
  if (plan_.recompute && stage.is_block) {
    Stream input = std::move(lane.inputs.back());
    lane.inputs.pop_back();
    if (lane.offloaded) input.hidden = lane.offloaded->take(index, lane.number);
    stage.stage->forward(pass, std::move(input));
  }
  lane.stream = stage.stage->backward(pass, std::move(lane.stream));
}

void Driver::run(std::span<const MicroBatch> batches, const Walk& walk, const at::Tensor& loss) {
  std::optional<OffloadedInputs> offloaded;
  if (offload_stream_) offloaded.emplace(*offload_stream_);
  std::vector<Lane> lanes;
  for (const MicroBatch& batch : batches)
    lanes.push_back({&batch, lanes.size(), offloaded ? &*offloaded : nullptr});

  const std::vector<Visit> visits = visits_of(model_, walk.gradient_scale.has_value());
  const size_t first_kept = visits.back().kind == Visit::Kind::backward ? visits.back().index : visits.size();
  for (auto visit = visits.begin(); visit != visits.end(); ++visit) {
    const std::string name = name_of(model_, *visit);
    platform_.job.set_activity(fmt::format("{}, {}", walk.activity, name));
    const Trace::Span span(walk.trace, name);
    if (walk.probe) walk.probe->next_stage();
    const UnitView weights = visit->unit < 0
                                 ? UnitView()
                                 : base_.acquire(visit->unit, next_unit({visit, visits.end()}, visit->unit));

    for (Lane& lane : lanes) {
      const bool in_encoder = visit->kind != Visit::Kind::head && model_.stages()[visit->index].in_encoder;
      const Tokens& tokens = in_encoder ? lane.batch->encoder : lane.batch->decoder;
      const StagePass pass{{.kernels = platform_.kernels,
                            .context = &platform_.context,
                            .compute = platform_.compute,
                            .dropout_key = walk.dropout_key,
                            .rows = tokens.rows,
                            .spare = plan_.spare},
                           &weights,
                           lane.batch,
                           &tokens,
                           walk.probe,
                           visit->kind == Visit::Kind::forward ? walk.expert_load : at::Tensor()};
      if (visit->kind == Visit::Kind::forward) {
        forward(visit->index, visit->index >= first_kept, pass, lane);
      } else if (visit->kind == Visit::Kind::backward) {
        backward(visit->index, pass, lane);
      } else {
        if (visit->index == 0) lane.head.input = std::move(lane.stream.hidden);
        model_.head().score(pass, visit->index, walk.gradient_scale, lane.head);
        if (!lane.head.loss.defined()) continue;
        loss.add_(lane.head.loss);
        if (walk.counts.defined()) count_targets(walk, lane.batch->targets, lane.head.correct);
        lane.stream = {.hidden = std::move(lane.head.gradient)};
      }
    }
    platform_.context.end_visit();
    if (visit->kind == Visit::Kind::backward && walk.gradients_done) {
      walk.gradients_done(model_.stages()[visit->index].first_parameter);
    }
  }
}

}  // namespace upcast
