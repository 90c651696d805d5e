#include "src/train/trainer.h"

#include <ATen/TensorOperators.h>
#include <fmt/ranges.h>

#include <cmath>

#include "kernels/random.h"
#include "src/config/settings.h"
#include "src/report/run_log.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/evaluation.h"
#include "src/train/nan_report.h"
#include "src/train/optimizer.h"
#include "src/train/overview.h"
#include "src/train/progress.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

using Clock = std::chrono::steady_clock;

// Means over the layers. Balance is the entropy of the load, from 0 (one expert has it all) to 1 (even).
ExtraMetrics expert_metrics(const at::Tensor& load) {
  if (!load.defined()) return {};
  const at::Tensor share = load / load.sum(1, true);
  const auto experts = static_cast<double>(load.size(1));
  return {{"expert_balance",
           experts == 1 ? 1 : -share.xlogy(share).sum(1).mean().item<double>() / std::log(experts)},
          {"experts_used", (load > 0).to(at::kDouble).mean().item<double>()}};
}

class Trainer {
 public:
  Trainer(const Platform& platform, const Run& run, const OutputLease& lease);
  Outcome run();
  void finish_saving();

 private:
  MemoryPlan choose_plan();
  void update();
  BatchResult gradients_for(const StagedBatch& batch, int64_t step, int64_t& retries);
  void evaluate_now();
  void save();
  void write_summary(Ending ending) const;

  bool every(std::optional<int64_t> period) const { return period && progress_.step % *period == 0; }
  bool stopped_early() const;
  std::optional<Ending> ending() const;

  const Platform& platform_;
  dist::Job& job_;
  const Run& run_;
  const Config& config_;
  const Parameters& parameters_;
  TokenStore train_;
  std::optional<TokenStore> eval_;
  BatchPlan batches_;
  int64_t total_steps_;
  Progress progress_;
  Json precision_;
  MemoryPlan plan_;
  Engine engine_;
  Optimizer optimizer_;
  LossScaler scaler_;
  CheckpointWriter checkpoints_;
  std::optional<RunLog> log_;  // on rank 0
  std::optional<Trace> trace_;

  std::optional<StagedBatch> next_batch_;
  bool unsaved_ = false;
  bool interrupted_ = false;
  // Of this process's updates, for the summary:
  int64_t tokens_ = 0;
  double seconds_ = 0;
  int64_t peak_memory_bytes_ = 0;
};

Trainer::Trainer(const Platform& platform, const Run& run, const OutputLease& lease)
    : platform_(platform),
      job_(platform.job),
      run_(run),
      config_(run.config()),
      parameters_(run.model().parameters()),
      train_(*run.data().train),
      eval_(run.data().eval),
      batches_(train_.size(), config_.train.global_batch_size, config_.data.shuffle, config_.train.seed),
      total_steps_(total_steps(config_.train, batches_.steps_per_epoch())),
      progress_(run.checkpoint() ? Progress::from_json(run.checkpoint()->state().trainer) : Progress()),
      plan_(choose_plan()),
      engine_(platform, run.model(), plan_),
      optimizer_(platform, config_, parameters_),
      scaler_(config_.precision.loss_scale, needs_loss_scaling(platform.compute)),
      checkpoints_(job_, lease, config_.checkpoint.keep, progress_.step),
      unsaved_(!run.checkpoint()) {
  if (run.checkpoint()) {
    optimizer_.restore(*run.checkpoint());
    if (scaler_.enabled() && progress_.scaler) scaler_.restore(*progress_.scaler);
    info("Resuming from step {} of {}, in {}", progress_.step, total_steps_,
         run.checkpoint()->folder().string());
  }
  engine_.should_stop = [this] { return stop_reason(config_, job_.rank() == 0).has_value(); };
  if (job_.rank() == 0) log_.emplace(config_.output, progress_.step, total_steps_);
  if (config_.train.trace) trace_.emplace(job_, *platform.world);
  job_.barrier();
}

MemoryPlan Trainer::choose_plan() {
  const int64_t batch_size = std::min(config_.train.global_batch_size, train_.size());
  if (job_.size() > batch_size) {
    warn(
        "there are more ranks ({}) than examples in a batch ({}), so some ranks only hold their share of the "
        "base. A larger train.global_batch_size would use them",
        job_.size(), batch_size);
  }
  std::vector<const TokenStore*> stores = {&train_};
  if (eval_) stores.push_back(&*eval_);
  const Hardware hardware = hardware_of(platform_);
  const MemoryModel memory(
      run_.model(), config_, hardware,
      workload_of(stores, config_.train.global_batch_size, job_.size(), /*training=*/true));
  const MemoryPlan plan = memory.choose();

  info("Training {} parameters of a {} model for {} steps, on {} x {}", parameters_.count(),
       run_.model().spec().type, total_steps_, job_.size(), platform_.info.name);
  info("{}", describe(plan));
  precision_ = precision_table(run_.model(), config_, platform_.compute, memory.estimate(plan));
  print_precision_table(precision_);
  if (!memory.fits(plan)) {
    warn("this run may need {} per rank, and {} is usable. If it runs out of memory, try {}",
         human_bytes(memory.estimate(plan).total()), human_bytes(hardware.usable_bytes()),
         fmt::join(memory.advice(plan), "; "));
  }
  return plan;
}

bool Trainer::stopped_early() const {
  return config_.train.early_stopping && progress_.evaluations_since_best >= *config_.train.early_stopping;
}

std::optional<Ending> Trainer::ending() const {
  const bool evaluation_owed = eval_ && !progress_.eval_loss();
  if ((progress_.step >= total_steps_ && !evaluation_owed) || stopped_early()) return Ending::finished;
  if (interrupted_) return Ending::interrupted;
  if (config_.train.stop_after_steps && progress_.step >= *config_.train.stop_after_steps)
    return Ending::paused;
  return std::nullopt;
}

Outcome Trainer::run() {
  job_.set_lockstep(true);
  while (true) {
    const bool started = progress_.step > 0;
    const bool evaluation_due =
        progress_.step >= total_steps_ || (started && every(config_.train.eval_every));
    if (eval_ && evaluation_due && !progress_.eval_loss() && !interrupted_) evaluate_now();
    if (ending()) break;
    const bool is_best = progress_.eval_loss() && progress_.evaluations_since_best == 0;
    if (started && (every(config_.checkpoint.every_steps) || is_best)) save();
    update();
    checkpoints_.poll();
  }

  const Ending end = *ending();
  if (end != Ending::interrupted) {
    // No later step will try the last update, so one example does, before anything is written.
    const StagedBatch example = engine_.stage(train_, std::array<int64_t, 1>{0});
    probe_batch(engine_, train_, example,
                {.activity = fmt::format("the check after step {}", progress_.step)}, /*updated=*/true);
  }
  save();
  finish_saving();
  log_.reset();
  if (trace_) trace_->write(config_.output / "trace.json");
  if (end != Ending::interrupted) export_adapter(job_, run_, progress_.step, progress_.eval_loss());
  if (job_.rank() == 0) write_summary(end);
  return {end, progress_.step};
}

// Repeats the batch at half the loss scale for as long as a gradient overflows on any rank.
BatchResult Trainer::gradients_for(const StagedBatch& batch, int64_t step, int64_t& retries) {
  const auto stage_next = [&] {
    if (!next_batch_ && step < total_steps_) next_batch_ = engine_.stage(train_, batches_.batch(step + 1));
  };
  for (;; ++retries) {
    const Walk walk{
        .activity = fmt::format("step {}", step),
        .gradient_scale = scaler_.scale() / static_cast<double>(std::max<int64_t>(batch.supervised, 1)),
        .dropout_key = kernels::random_bits(config_.train.seed, step),
        .trace = trace_ ? &*trace_ : nullptr};
    BatchResult result = engine_.run(batch, walk, stage_next);
    const bool loss_finite = std::isfinite(result.loss);
    if (loss_finite && result.gradients_finite) {
      // A norm whose variance has overflowed gives zeros, and so a finite loss with no gradient at all.
      if (result.gradient_norm == 0 && batch.supervised > 0)
        probe_batch(engine_, train_, batch, walk, step > 1);
      return result;
    }
    if (!loss_finite || !scaler_.back_off()) report_failure(engine_, train_, batch, walk, step > 1);
  }
}

void Trainer::update() {
  const kernels::Range range(kernels::kUpdateRange);
  const Clock::time_point start = Clock::now();
  const int64_t gathered_before = engine_.base().gathered_bytes();
  UpdateRecord record{.step = progress_.step + 1};
  const StagedBatch batch = next_batch_ ? *std::exchange(next_batch_, std::nullopt)
                                        : engine_.stage(train_, batches_.batch(record.step));
  if (batch.supervised == 0)
    warn("no token of step {} is supervised, so its loss and gradient are zero", record.step);

  const BatchResult result = gradients_for(batch, record.step, record.overflow_retries);
  run_.require_finite_start();
  record.loss = result.loss / static_cast<double>(std::max<int64_t>(batch.supervised, 1));
  record.loss_scale = scaler_.scale();
  record.grad_norm = result.gradient_norm / record.loss_scale;
  record.learning_rate = learning_rate(config_.optimizer, record.step, total_steps_);
  {
    const Trace::Span span(trace_ ? &*trace_ : nullptr, "optimizer");
    optimizer_.step(record.step, record.learning_rate, record.loss_scale, record.grad_norm);
  }
  scaler_.count_clean_step();

  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  record.tokens = batch.tokens;
  record.tokens_per_second = static_cast<double>(batch.tokens) / seconds;
  record.peak_memory_bytes = peak_memory_bytes_ = result.peak_memory_bytes;
  record.gathered_bytes = engine_.base().gathered_bytes() - gathered_before;
  record.extra = expert_metrics(result.expert_load);
  if (log_) log_->record(record);

  progress_.step = record.step;
  progress_.loss = record.loss;
  progress_.tokens += batch.tokens;
  progress_.overflow_retries += record.overflow_retries;
  tokens_ += batch.tokens;
  seconds_ += seconds;
  unsaved_ = true;
  interrupted_ = result.stop_requested;
}

void Trainer::evaluate_now() {
  const auto evaluation = evaluate(engine_, *eval_, config_.train.global_batch_size, progress_.step > 0);
  interrupted_ = !evaluation;
  if (!evaluation) return;
  progress_.record_evaluation(evaluation->loss);
  if (log_) log_->record(EvalRecord{progress_.step, evaluation->loss});
  unsaved_ = true;
}

void Trainer::save() {
  if (!std::exchange(unsaved_, false)) return;
  require_finite_adapter(platform_, parameters_, fmt::format("after step {}", progress_.step));
  if (scaler_.enabled()) progress_.scaler = scaler_.state();
  CheckpointState state{progress_.step, progress_.eval_loss(), result_settings(config_), run_.fingerprints(),
                        progress_.json()};
  state.trainer["vocabulary_rows"] = run_.vocabulary().rows;
  state.trainer["fresh_rows"] = run_.vocabulary().fresh;
  state.trainer["as_first_read"] = run_.source().as_first_read();

  std::vector<SavedTensor> tensors = optimizer_.saved();
  for (const Parameter& parameter : parameters_.all())
    tensors.push_back({std::string(kAdapterGroup) + parameter.name, parameter.value});
  checkpoints_.save(state, tensors);
}

void Trainer::finish_saving() {
  job_.set_lockstep(false);
  checkpoints_.wait();
}

void Trainer::write_summary(Ending ending) const {
  Json summary = {{"finished", ending == Ending::finished},
                  {"steps", progress_.step},
                  {"total_steps", total_steps_},
                  {"stopped_early", stopped_early()}};
  if (progress_.loss) summary["loss"] = *progress_.loss;
  if (progress_.latest_evaluation) {
    summary["eval_loss"] = progress_.latest_evaluation->loss;
    summary["best_eval_loss"] = progress_.best_evaluation->loss;
    summary["best_step"] = progress_.best_evaluation->step;
  }
  summary["tokens"] = progress_.tokens;
  summary["overflow_retries"] = progress_.overflow_retries;
  if (tokens_ > 0) {
    summary["tokens_per_second"] = static_cast<double>(tokens_) / seconds_;
    summary["peak_memory_bytes"] = peak_memory_bytes_;
  }
  summary.update({{"trainable_parameters", parameters_.count()},
                  {"device", platform_.info.name},
                  {"ranks", job_.size()},
                  {"shard_size", plan_.shard_size},
                  {"micro_batch_tokens", plan_.micro_batch_tokens},
                  {"recompute", plan_.recompute},
                  {"precision", precision_}});
  write_file_atomically(config_.output / "summary.json", json_text(summary));

  if (ending == Ending::interrupted) {
    info("Stopped at step {} of {} for {}, with a checkpoint. The same command goes on from there",
         progress_.step, total_steps_, stop_reason(config_, true).value_or("a request to another rank"));
  } else if (ending == Ending::paused) {
    info("Stopped at step {} of {} for train.stop_after_steps, with a checkpoint", progress_.step,
         total_steps_);
  } else if (stopped_early()) {
    info(
        "Stopped early at step {}: the best evaluation was at step {}. `upcast export` and `upcast merge` "
        "take that "
        "one with checkpoint.from=best",
        progress_.step, progress_.best_evaluation->step);
  } else {
    info("Finished {} steps", progress_.step);
  }
  remove_stop_file(config_);
}

}  // namespace

Outcome train(const Platform& platform, const Run& run, const OutputLease& lease) {
  Trainer trainer(platform, run, lease);
  try {
    return trainer.run();
  } catch (const NumericalError&) {
    // Every rank throws this at the same point, so the last good checkpoint can still be committed.
    trainer.finish_saving();
    throw;
  }
}

}  // namespace upcast
