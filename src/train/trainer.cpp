#include "src/train/trainer.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "kernels/random.h"
#include "src/engine/nan_report.h"
#include "src/engine/precision.h"
#include "src/objective/objectives.h"
#include "src/report/run_log.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/evaluation.h"
#include "src/train/optimizer.h"
#include "src/train/parameter_values.h"
#include "src/train/source_metrics.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

using Clock = std::chrono::steady_clock;

Progress::Score score_of(int64_t step, const Evaluation& evaluation) {
  return {step, evaluation.loss, evaluation.metrics};
}

class Trainer {
 public:
  Trainer(Engine& engine, const Training& training, const TrainingPlan& plan, Trace* trace,
          const OutputLease& lease);
  Outcome run();
  void finish_saving();

 private:
  Task task_for(const PackedBatch& batch) const {
    return {&batch, engine_.sets().front(), &training_.objective};
  }
  void update();
  WalkResult gradients_for(const PackedBatch& batch, int64_t step, int64_t& retries);
  std::optional<Evaluation> score(int64_t step);
  bool take_samples();
  void evaluate_now();
  void score_again();
  bool has_diverged();
  void save();
  Json figures() const;

  bool is_due(Strategy strategy, std::optional<double> period) const;
  std::optional<Ending> ending() const;

  const Platform& platform_;
  dist::Job& job_;
  const Training& training_;
  const Config& config_;
  const Parameters& parameters_;
  TaskRunner train_;
  std::optional<TaskRunner> eval_;
  Progress progress_;
  BatchPlan batches_;
  RateCurve curve_;
  const TrainingPlan& plan_;
  Engine& engine_;
  Optimizer optimizer_;
  LossScaler scaler_;
  CheckpointWriter checkpoints_;
  std::optional<RunLog> log_;  // on rank 0
  Trace* trace_;

  std::optional<PackedBatch> next_batch_;
  bool unsaved_ = false;
  Clock::time_point last_saved_ = Clock::now();
  bool save_due_ = false;  // checkpoint.every has elapsed
  bool interrupted_ = false;
  bool ignores_time_limit_ = false;
  // Of this process's updates, for the summary:
  int64_t tokens_ = 0;
  double seconds_ = 0;
  int64_t peak_memory_bytes_ = 0;
};

Trainer::Trainer(Engine& engine, const Training& training, const TrainingPlan& plan, Trace* trace,
                 const OutputLease& lease)
    : platform_(engine.platform()),
      job_(platform_.job),
      training_(training),
      config_(training.config),
      parameters_(training.model.adapter().parameters),
      train_(training.train, training.objective, batch_size(config_), example_order(config_)),
      eval_(training.eval
                ? std::make_optional<TaskRunner>(*training.eval, training.objective, batch_size(config_))
                : std::nullopt),
      progress_(training.progress),
      batches_(progress_.batches(config_, train_.store().token_counts())),
      curve_(progress_.curve(config_)),
      plan_(plan),
      engine_(engine),
      optimizer_(platform_, engine.walker().mesh, config_, parameters_),
      scaler_(config_.precision.loss_scale, needs_loss_scaling(platform_.compute)),
      checkpoints_(job_, lease, config_.checkpoint.keep),
      trace_(trace),
      unsaved_(!training.is_saved) {
  if (training.resumed) {
    optimizer_.restore(*training.resumed);
    train_.restore(*training.resumed, training.base);
    if (eval_) eval_->restore(*training.resumed, training.base);
    if (scaler_.enabled() && progress_.scaler) scaler_.restore(*progress_.scaler);
    training.resumed->close_files();
  }
  engine_.should_stop = [this] {
    return stop_reason(config_, job_.rank() == 0, !ignores_time_limit_).has_value();
  };
  engine_.should_save = [this] { return Clock::now() - last_saved_ >= config_.checkpoint.every; };
  if (job_.rank() == 0) log_.emplace(config_.output, progress_.step, curve_.total_steps);
  job_.barrier();
}

bool Trainer::is_due(Strategy strategy, std::optional<double> period) const {
  if (strategy == Strategy::epoch) return batches_.position_after(progress_.step).data.offset == 0;
  return period && progress_.step % whole_steps(*period, curve_.total_steps) == 0;
}

std::optional<Ending> Trainer::ending() const {
  const std::optional<Ending> reached = progress_.ending(config_);
  const bool scores_are_current = !eval_ || progress_.scored_on == training_.scored_on;
  if (reached == Ending::finished && scores_are_current) return reached;
  return interrupted_ ? Ending::interrupted : reached;
}

Outcome Trainer::run() {
  job_.set_lockstep(true);
  if (training_.resumed && unsaved_) save();
  if (eval_ && progress_.scored_on != training_.scored_on) score_again();
  while (true) {
    const bool evaluation_due = progress_.step == 0 || progress_.step >= curve_.total_steps ||
                                is_due(config_.train.eval_strategy, config_.train.eval_every);
    if (eval_ && evaluation_due && !progress_.eval_loss() && !interrupted_) evaluate_now();
    if (ending()) break;
    const bool is_best = progress_.best_evaluation && progress_.best_evaluation->step == progress_.step;
    const bool is_regular = is_due(config_.checkpoint.save_strategy, config_.checkpoint.every_steps);
    const bool ends_stable_phase = progress_.step == curve_.last_stable_step();
    if (progress_.step > 0 && (is_regular || is_best || ends_stable_phase || save_due_)) save();
    update();
    checkpoints_.poll();
  }

  const Ending end = *ending();
  if (end != Ending::interrupted) {
    // No later step will reveal a NaN caused by the last update, so probe one example before saving.
    const PackedBatch example = engine_.pack(train_.store(), std::array<int64_t, 1>{0});
    probe_batch(engine_, train_.store(), task_for(example),
                {.activity = fmt::format("the check after step {}", progress_.step)}, /*updated=*/true);
  }
  if (end == Ending::finished) {
    progress_.diverged = has_diverged();
    // A finished run saves again, to record `diverged`. At any other ending, a step that is already saved
    // keeps its checkpoint, which has the settings that it was trained under.
    unsaved_ = true;
  }
  save();
  finish_saving();
  log_.reset();
  return {end, progress_, figures(), config_.train.trace ? trace_->text() : ""};
}

// Repeats the batch at half the loss scale for as long as a gradient overflows on any rank.
WalkResult Trainer::gradients_for(const PackedBatch& batch, int64_t step, int64_t& retries) {
  const auto pack_next = [&] {
    if (!next_batch_ && step < curve_.total_steps)
      next_batch_ = engine_.pack(train_.store(), batches_.batch(step + 1));
  };
  for (;; ++retries) {
    Task task = task_for(batch);
    task.mode = Mode::training;
    task.loss_scale = scaler_.scale();
    if (train_.store().sources().size() > 1)
      task.notes =
          at::empty({batch.counts.examples, 1}, at::TensorOptions(platform_.device()).dtype(at::kFloat));
    if (has_dropout(config_.objective)) task.dropout_key = kernels::random_bits(config_.train.seed, step);
    const Walk walk{.activity = fmt::format("step {}", step), .trace = trace_, .is_update = true};
    WalkResult result = train_.run(engine_, {&task, 1}, walk, step > 1, pack_next);
    const TaskResult& own = result.tasks.front();
    const bool loss_finite = std::isfinite(own.loss);
    if (loss_finite && own.gradients_finite) {
      // A normalisation layer whose variance overflowed outputs zeros, which gives a finite
      // loss and no gradient.
      if (own.gradient_norm == 0 && own.loss != 0) probe_batch(engine_, train_.store(), task, walk, step > 1);
      return result;
    }
    if (!loss_finite || !scaler_.back_off()) report_failure(engine_, train_.store(), task, walk, step > 1);
  }
}

void Trainer::update() {
  const kernels::Range range(kernels::kUpdateRange);
  const Clock::time_point start = Clock::now();
  const int64_t gathered_before = engine_.gathered_bytes();
  UpdateRecord record{.step = progress_.step + 1};
  const PackedBatch batch = next_batch_ ? *std::exchange(next_batch_, std::nullopt)
                                        : engine_.pack(train_.store(), batches_.batch(record.step));
  if (batch.counts.supervised == 0)
    warn("no token of step {} is supervised, so its loss and gradient are zero", record.step);

  const WalkResult result = gradients_for(batch, record.step, record.overflow_retries);
  training_.after_pass();
  const TaskResult& own = result.tasks.front();
  record.loss = own.loss;
  record.loss_scale = scaler_.scale();
  record.grad_norm = own.gradient_norm / record.loss_scale;
  record.learning_rate = curve_.rate(record.step);
  {
    const Trace::Span span(trace_, "optimizer");
    optimizer_.step(record.step, record.learning_rate, record.loss_scale, record.grad_norm);
  }
  scaler_.count_clean_step();

  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  record.tokens = batch.counts.tokens;
  record.tokens_per_second = static_cast<double>(batch.counts.tokens) / seconds;
  record.peak_memory_bytes = peak_memory_bytes_ = result.peak_memory_bytes;
  record.gathered_bytes = engine_.gathered_bytes() - gathered_before;
  record.extra = own.metrics;
  if (own.notes.defined()) {
    std::ranges::move(source_metrics(train_.store(), training_.objective, batch.examples, own.notes),
                      std::back_inserter(record.extra));
  }
  if (log_) log_->record(record);

  progress_.step = record.step;
  progress_.loss = record.loss;
  progress_.diverged = false;
  if (!progress_.first_update && batch.counts.supervised > 0)
    progress_.first_update = {record.loss, batch.examples};
  progress_.tokens += batch.counts.tokens;
  progress_.overflow_retries += record.overflow_retries;
  tokens_ += batch.counts.tokens;
  seconds_ += seconds;
  unsaved_ = true;
  save_due_ = result.save_requested;
  interrupted_ = result.stop_requested;
}

// Evaluates the parameters now in memory, which are those of `step`. Nothing if it was interrupted.
std::optional<Evaluation> Trainer::score(int64_t step) {
  // An evaluation cannot be resumed. So until this launch has trained a step, it ignores train.time_limit.
  // Otherwise a job with a short limit could requeue for ever.
  ignores_time_limit_ = tokens_ == 0;
  const auto evaluations = evaluate(engine_, *eval_, step > 0);
  ignores_time_limit_ = false;
  interrupted_ = evaluations.empty();
  return interrupted_ ? std::nullopt : std::optional(evaluations.front());
}

// False if it was interrupted. The evaluation then does not count either, and the next launch repeats both.
bool Trainer::take_samples() {
  if (training_.samples == nullptr) return true;
  ignores_time_limit_ = tokens_ == 0;
  std::optional<std::vector<Sample>> samples =
      training_.samples->take({engine_.walker(), config_, training_.samples->endings(),
                               /*beside_training=*/true, engine_.should_stop},
                              *engine_.sets().front());
  ignores_time_limit_ = false;
  interrupted_ = !samples;
  if (samples && log_) log_->record(SamplesRecord{progress_.step, std::move(*samples)});
  return !interrupted_;
}

void Trainer::evaluate_now() {
  const std::optional<Evaluation> now = score(progress_.step);
  if (!now || !take_samples()) return;
  progress_.record_evaluation(score_of(progress_.step, *now));
  if (log_) log_->record(EvalRecord{progress_.step, now->loss, now->metrics});
}

// Evaluates the best step again after the evaluation data or the base has changed, because the recorded
// losses cannot be compared with new ones.
void Trainer::score_again() {
  constexpr double kRounding = 1e-3;
  std::optional<Progress::Score> best = progress_.best_evaluation;
  if (best) {
    const at::Tensor current = parameters_.values().cpu().clone();
    if (best->step != progress_.step) {
      const auto checkpoint =
          open_checkpoint(job_, config_.output, {CheckpointChoice::Kind::step, best->step}, OnDamage::fail);
      set_parameters(platform_, parameters_, *checkpoint, read_share(job_, *checkpoint));
    }
    const std::optional<Evaluation> again = score(best->step);
    parameters_.values().copy_(current);
    parameters_.refresh_working();
    if (!again) return;
    best = score_of(best->step, *again);
  }
  // An empty `scored_on`, as in a version 1 checkpoint, does not say what the losses were measured on. If the
  // best step gives the same loss again, assume that nothing has changed.
  const bool unchanged =
      std::exchange(progress_.scored_on, training_.scored_on).empty() &&
      (!best || std::abs(best->loss - progress_.best_evaluation->loss) <= kRounding * best->loss);
  if (unchanged) return;
  progress_.first_evaluation.reset();
  progress_.latest_evaluation.reset();
  progress_.best_evaluation = best;
  if (best) {
    info(
        "The evaluation data, the base or the loss has changed. The best step, {}, now has the loss {:.4f}, "
        "and early "
        "stopping counts from here",
        best->step, best->loss);
    evaluate_now();
  }
  progress_.evaluations_since_best = 0;
}

// One batch's loss is too noisy to judge by, so the same examples as at the start must confirm it: the
// evaluation data or, without that, the first batch.
bool Trainer::has_diverged() {
  const std::optional<Progress::FirstUpdate>& first = progress_.first_update;
  if (!first || !is_far_above(*progress_.loss, first->loss)) return false;
  if (progress_.first_evaluation && progress_.eval_loss())
    return is_far_above(*progress_.eval_loss(), progress_.first_evaluation->loss);
  const PackedBatch batch = engine_.pack(train_.store(), first->examples);
  Task task = task_for(batch);
  const WalkResult again =
      train_.run(engine_, {&task, 1}, {.activity = "scoring the first batch again"}, /*updated=*/true);
  return is_far_above(again.tasks.front().loss, first->loss);
}

void Trainer::save() {
  if (!std::exchange(unsaved_, false)) return;
  require_finite_adapter(platform_, parameters_, fmt::format("after step {}", progress_.step));
  progress_.scaler = scaler_.enabled() ? std::optional(scaler_.state()) : std::nullopt;
  progress_.position = batches_.position_after(progress_.step);
  progress_.adapter = hash_parameters(job_, parameters_);
  CheckpointState state = training_.record;
  state.step = progress_.step;
  state.eval_loss = progress_.eval_loss();
  state.trainer = progress_.json();
  if (const auto stable = curve_.last_stable_step()) state.resolved[kStableStepKey] = *stable;

  std::vector<SavedTensor> tensors = optimizer_.saved();
  std::ranges::copy(training_.attachments, std::back_inserter(tensors));
  std::ranges::move(saved_values(job_, parameters_, kAdapterGroup), std::back_inserter(tensors));
  if (const AdapterSet* reference = training_.model.reference()) {
    std::ranges::move(saved_values(job_, reference->parameters, kReferenceGroup),
                      std::back_inserter(tensors));
    const SavedTensor kept = tensors.emplace_back(train_.saved(training_.base).value());
    if (eval_ && eval_->saved(training_.base)->name != kept.name)
      tensors.push_back(*eval_->saved(training_.base));
  }
  checkpoints_.save(state, tensors);
  last_saved_ = Clock::now();
  // When checkpoint.every has triggered the save, steps may be slow, so commit now rather
  // than after the next.
  if (save_due_) checkpoints_.wait();
}

void Trainer::finish_saving() {
  job_.set_lockstep(false);
  checkpoints_.wait();
}

Json Trainer::figures() const {
  Json figures = Json::object();
  if (tokens_ > 0) {
    figures["tokens_per_second"] = static_cast<double>(tokens_) / seconds_;
    figures["peak_memory_bytes"] = peak_memory_bytes_;
  }
  figures.update({{"trainable_parameters", parameters_.count()},
                  {"device", platform_.info.name},
                  {"ranks", job_.size()},
                  {"shard_size", plan_.memory.shard_size},
                  {"expert_size", plan_.memory.expert_size},
                  {"micro_batch_tokens", plan_.memory.micro_batch_tokens},
                  {"recompute", plan_.memory.recompute},
                  {"precision", plan_.precision}});
  return figures;
}

}  // namespace

Outcome train(Engine& engine, const Training& training, const TrainingPlan& plan, Trace* trace,
              const OutputLease& lease) {
  Trainer trainer(engine, training, plan, trace, lease);
  try {
    return trainer.run();
  } catch (const NumericalError&) {
    // Every rank throws this at the same point, so the last good checkpoint can still be committed.
    trainer.finish_saving();
    throw;
  }
}

}  // namespace upcast
