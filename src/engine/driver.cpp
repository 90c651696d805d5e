#include "src/engine/driver.h"

#include <fmt/format.h>

#include <algorithm>

#include "src/support/fiber.h"

namespace upcast {
namespace {

std::string name_of(const Model& model, const Visit& visit) {
  if (visit.kind == Visit::Kind::readout) return model.spec().head;
  return model.stages()[visit.index].name + (visit.kind == Visit::Kind::forward ? " forward" : " backward");
}

}  // namespace

// One micro-batch's state during a round.
struct Driver::Lane {
  const Task* task = nullptr;
  const TaskOutputs* outputs = nullptr;
  // Null in an idle lane, which only serves this rank's experts to the micro-batches of other ranks.
  const MicroBatch* batch = nullptr;
  size_t number = 0;
  size_t first_trained = 0;              // earlier stages keep nothing, and have no backward
  OffloadedInputs* offloaded = nullptr;  // shared by the lanes; if set, it has the `hidden` of `inputs`
  Activations state;                     // the activations in forward, and their gradients in backward
  std::unique_ptr<Reading> reading;
  Tape tape;
  std::vector<Activations> inputs;    // of the blocks that will be recomputed
  std::optional<size_t> shares_from;  // the first of the consecutive lanes whose frozen products it shares

  int64_t tokens() const {
    return batch->decoder.rows.size() + (batch->encoder.ids.defined() ? batch->encoder.rows.size() : 0);
  }
};

std::optional<ExpertGroup> expert_group(const Platform& platform, dist::Mesh& mesh, const MemoryPlan& plan) {
  if (plan.expert_size == 1) return std::nullopt;
  dist::Communicator& ranks = mesh.group(dist::Axis::expert);
  return ExpertGroup{
      {ranks.rank(), ranks.size()}, plan.largest_micro_batch, &ranks, &platform.job, platform.device()};
}

Driver::Driver(const Platform& platform, const Model& model, dist::Mesh& mesh, FrozenBase& base,
               const MemoryPlan& plan)
    : platform_(platform),
      model_(model),
      base_(base),
      plan_(plan),
      experts_(expert_group(platform, mesh, plan)),
      shared_(*platform.kernels, platform.context) {
  if (plan.offload && !platform.device().is_cpu()) offload_stream_.emplace(platform.device());
}

void Driver::forward(size_t index, StagePass pass, Lane& lane) const {
  const PlacedStage& stage = model_.stages()[index];
  const bool has_backward = index >= lane.first_trained;
  if (has_backward && plan_.recompute && stage.is_block) {
    lane.state.add_branch();
    lane.inputs.push_back(lane.state);
    if (lane.offloaded) lane.offloaded->put(index, lane.number, std::exchange(lane.inputs.back().hidden, {}));
  } else if (has_backward) {
    pass.tape = &lane.tape;
  }
  pass.counters = lane.outputs->counters;
  lane.state = stage.stage->forward(pass, std::move(lane.state));
}

// Every task's readout ends in the last visit, so that a task finds the notes of those before it. One that
// needs fewer visits than another reads no frozen weights, and starts late.
void Driver::read_out(size_t visits_left, const StagePass& pass, Lane& lane) const {
  const Task& task = *lane.task;
  const Readout& readout = model_.readout(*task.adapter);
  const size_t needed = readout.units().size();
  if (visits_left > needed) return;
  if (visits_left == needed)
    lane.reading = readout.start(std::exchange(lane.state, {}).hidden, task.readout_request());
  lane.reading->forward(pass, needed - visits_left);
  if (visits_left > 1) return;

  const at::Tensor weights =
      task.objective->add(*lane.batch, lane.reading->values(), task.whole(), lane.outputs->sums);
  if (task.trains()) lane.state.hidden = lane.reading->backward(pass, weights);
  lane.reading.reset();
}

void Driver::backward(size_t index, StagePass pass, Lane& lane) const {
  if (index < lane.first_trained) return;
  const PlacedStage& stage = model_.stages()[index];
  pass.tape = &lane.tape;
  if (plan_.recompute && stage.is_block) {
    Activations input = std::move(lane.inputs.back());
    lane.inputs.pop_back();
    if (lane.offloaded) input.hidden = lane.offloaded->take(index, lane.number);
    stage.stage->forward(pass, std::move(input));
  }
  lane.state = stage.stage->backward(pass, std::move(lane.state));
}

// What forward() and backward() do with the stage's experts, for an idle lane.
void Driver::serve(const Visit& visit, StagePass pass, Lane& lane) const {
  const PlacedStage& stage = model_.stages()[visit.index];
  const bool has_backward = visit.index >= lane.first_trained;
  const bool recomputes = plan_.recompute && stage.is_block;
  if (visit.kind == Visit::Kind::forward) {
    if (has_backward && !recomputes) pass.tape = &lane.tape;
    stage.serve_forward(pass);
  } else if (has_backward) {
    pass.tape = &lane.tape;
    if (recomputes) stage.serve_forward(pass);
    stage.serve_backward(pass);
  }
}

// `stage` is null in the readout.
StagePass Driver::pass_for(const Lane& lane, const PlacedStage* stage, const UnitView& weights,
                           const Walk& walk) const {
  const bool shares = lane.shares_from && stage && stage->is_block;
  StagePass pass{{.kernels = shares ? &shared_.kernels() : platform_.kernels,
                  .context = &platform_.context,
                  .device = platform_.device().type(),
                  .compute = platform_.compute,
                  .dropout_key = lane.task->dropout_key,
                  .spare = lane.shares_from ? 0 : plan_.spare},
                 lane.task->adapter,
                 &weights,
                 lane.batch};
  pass.probe = walk.probe;
  pass.experts = experts_ ? &*experts_ : nullptr;
  if (!lane.batch) return pass;
  pass.tokens = stage && stage->in_encoder ? &lane.batch->encoder : &lane.batch->decoder;
  pass.rows = pass.tokens->rows;
  return pass;
}

// One lane after another, but for those that take turns in a block: to share its products, or to hide their
// all-to-alls. The latter are of one task, because a GPU prepares a block's experts for one set at a time.
void Driver::run_lanes(const PlacedStage* stage, std::span<Lane> lanes,
                       const std::function<void(Lane&)>& run) {
  const bool exchanges = experts_ && stage && !stage->experts.empty();
  for (auto lane = lanes.begin(); lane != lanes.end();) {
    const Lane& first = *lane;
    if (!exchanges && !(first.shares_from && stage && stage->is_block)) {
      if (first.batch) run(*lane);
      ++lane;
      continue;
    }
    std::vector<std::function<void()>> bodies;
    for (; lane != lanes.end() &&
           (exchanges ? lane->task == first.task : lane->shares_from == first.shares_from);
         ++lane)
      bodies.emplace_back([&run, own = &*lane] { run(*own); });
    exchanges ? run_in_turns(bodies, plan_.lanes) : shared_.run(bodies);
  }
}

void Driver::run_round(std::span<const Visit> visits, std::span<Lane> lanes, const Walk& walk,
                       const std::function<void(const PlacedStage&)>& after_backward) {
  const size_t readout_visits = std::ranges::count(visits, Visit::Kind::readout, &Visit::kind);
  for (auto visit = visits.begin(); visit != visits.end(); ++visit) {
    const std::string name = name_of(model_, *visit);
    platform_.job.set_activity(fmt::format("{}, {}", walk.activity, name));
    const Trace::Span span(walk.trace, name);
    if (walk.probe) walk.probe->next_stage();
    const UnitView weights = visit->unit < 0
                                 ? UnitView()
                                 : base_.acquire(visit->unit, next_unit({visit, visits.end()}, visit->unit));

    const PlacedStage* stage = visit->kind == Visit::Kind::readout ? nullptr : &model_.stages()[visit->index];
    run_lanes(stage, lanes, [&](Lane& lane) {
      const StagePass pass = pass_for(lane, stage, weights, walk);
      if (!lane.batch) {
        serve(*visit, pass, lane);
      } else if (visit->kind == Visit::Kind::forward) {
        forward(visit->index, pass, lane);
      } else if (visit->kind == Visit::Kind::readout) {
        read_out(readout_visits - visit->index, pass, lane);
      } else {
        backward(visit->index, pass, lane);
      }
    });
    platform_.context.end_visit();
    if (visit->kind == Visit::Kind::backward) after_backward(model_.stages()[visit->index]);
  }
}

std::vector<Driver::Lane> Driver::lanes_of(std::span<const Task> tasks, std::span<const TaskOutputs> outputs,
                                           size_t round, OffloadedInputs* offloaded) const {
  std::vector<Lane> lanes;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const PackedBatch& batch = *tasks[i].batch;
    if (round >= batch.rounds.size()) continue;
    const std::vector<MicroBatch>& own = batch.rounds[round];
    for (size_t slot = 0; slot < (experts_ ? batch.most_micro_batches[round] : own.size()); ++slot) {
      lanes.push_back({&tasks[i], &outputs[i], slot < own.size() ? &own[slot] : nullptr, lanes.size(),
                       first_trained_stage(model_, tasks[i]), offloaded});
    }
  }
  if (plan_.sharing_tokens > 0) find_sharing(lanes);
  return lanes;
}

// Consecutive small lanes share, as long as they are no larger together than one micro-batch may be.
void Driver::find_sharing(std::span<Lane> lanes) const {
  for (size_t first = 0; first < lanes.size();) {
    size_t end = first;
    for (int64_t tokens = 0; end < lanes.size() && lanes[end].tokens() <= plan_.sharing_tokens; ++end) {
      tokens += lanes[end].tokens();
      if (tokens > plan_.micro_batch_tokens) break;
    }
    for (size_t lane = first; end - first > 1 && lane < end; ++lane) lanes[lane].shares_from = first;
    first = std::max(end, first + 1);
  }
}

void Driver::run(std::span<const Task> tasks, std::span<const TaskOutputs> outputs, const Walk& walk) {
  const std::vector<Visit> visits = visits_of(model_, tasks);
  size_t rounds = 0;
  for (const Task& task : tasks) {
    TORCH_CHECK(std::ranges::count(tasks, task.adapter, &Task::adapter) == 1,
                "two tasks of a walk have the same adapter set");
    rounds = std::max(rounds, task.batch->rounds.size());
  }

  for (size_t round = 0; round < rounds; ++round) {
    std::optional<OffloadedInputs> offloaded;
    if (offload_stream_) offloaded.emplace(*offload_stream_);
    std::vector<Lane> lanes = lanes_of(tasks, outputs, round, offloaded ? &*offloaded : nullptr);
    run_round(visits, lanes, walk, [&](const PlacedStage& stage) {
      for (size_t i = 0; round + 1 == rounds && i < tasks.size(); ++i) {
        if (outputs[i].gradients_complete)
          outputs[i].gradients_complete(stage.training[*tasks[i].adapter].first_parameter);
      }
    });
  }
}

}  // namespace upcast
