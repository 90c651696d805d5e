#include "src/run/launch.h"

#include "dist/together.h"
#include "src/base/save_base.h"
#include "src/checkpoint/manifest.h"
#include "src/engine/precision.h"
#include "src/objective/objectives.h"
#include "src/report/journal.h"
#include "src/run/decomposed_start.h"
#include "src/run/ending.h"
#include "src/run/plan_changes.h"
#include "src/run/rehearsal.h"
#include "src/run/training_start.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/rate_factors.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

void require_model_and_data(const Config& config) {
  require_key(config, "model.path");
  require_key(config, "data.train");
}

// Before the output's folder is made.
fs::path checked_output(const Config& given) {
  if (!fs::exists(given.output) && given.checkpoint.from.kind != CheckpointChoice::Kind::path)
    require_model_and_data(given);
  return given.output;
}

RunRecord new_record(dist::Job& job, const Config& config, const ChosenAdapter& start, const OpenedBase& base,
                     const PreparedData& data) {
  RunRecord record{.settings = result_settings(config),
                   .base = base.identity,
                   .snapshot = base.snapshot,
                   .first_reading = base.source.as_first_read(),
                   .text = {.tokenizer = data.tokenizer.files, .date = data.date}};
  if (start.record) {
    record.fingerprints = start.record->fingerprints;
  } else {
    if (start.tensors) record.fingerprints["adapter.init_from"] = start.weights_hash;
    record.fingerprints["model.tokenizer"] =
        dist::on_rank_zero(job, [&] { return tokenizer_fingerprint(base.folders.tokenizer.string()); });
  }
  record.fingerprints["data.train"] = data.train->fingerprint();
  record.fingerprints["data.files"] = data.train_files;
  record.fingerprints.erase("data.eval");
  if (data.eval) record.fingerprints["data.eval"] = data.eval->fingerprint();
  return record;
}

// A fingerprint of what evaluation losses depend on besides the adapter, for Progress::scored_on.
std::string scored_on(const Config& config, const OpenedBase& base, const PreparedData& data) {
  if (!data.eval) return "";
  Hasher hasher;
  hasher.add(data.eval->fingerprint()).add(base.identity.sampled).add(base.identity.weights);
  hasher.add(choice_name(config.model.storage));
  if (config.objective.type == ObjectiveType::sft) return hasher.hex();
  const Json settings = result_settings(config);
  for (const auto& setting : settings.items()) {
    const bool shapes_loss = setting.key().starts_with("objective.") && setting.key() != "objective.labels";
    if (shapes_loss || setting.key() == batch_key(config)) hasher.add(setting.value().dump());
  }
  return hasher.hex();
}

std::string computed_on(const Config& config, const OpenedBase& base) {
  return Hasher()
      .add(base.identity.json().dump())
      .add(choice_name(config.model.storage))
      .add(choice_name(config.precision.compute))
      .hex();
}

bool has_nothing_to_do(const Training& training, const RunFolder& folder) {
  const Progress& progress = training.progress;
  const bool other_evaluation =
      training.eval && !progress.scored_on.empty() && progress.scored_on != training.scored_on;
  return training.is_saved && progress.ending(training.config) && !other_evaluation &&
         summary_is_of(folder, training.config, progress);
}

// Marks the run as under way: removes its summary, writes its config, and rolls its folder back to the
// checkpoint that is resumed.
void begin_launch(dist::Job& job, const Config& config, const ChosenAdapter& start, Progress& progress) {
  dist::on_rank_zero(job, "preparing the output", [&] {
    remove_own_file(config.output, kSummaryFile);
    write_own_file(config.output, kConfigFile, config_yaml(config));
    if (start.checkpoint)
      go_back_to(config.output, start.checkpoint->folder(), progress.step, branch_name(config));
    begin_journal(config.output, progress.step);
    // If this launch is killed, the page must not give the verdict of the one before.
    if (fs::exists(config.output / kReportFile)) write_report(config.output);
    return "";
  });
  const std::optional<Progress::Score>& best = progress.best_evaluation;
  if (!best || best->step == progress.step ||
      dist::rank_zero_finds(job, [&] { return fs::exists(checkpoint_folder(config.output, best->step)); }))
    return;
  info("The checkpoint of the best step, {}, is not in this run, so the search for the best starts again",
       best->step);
  progress.best_evaluation.reset();
  progress.evaluations_since_best = 0;
}

// The curves help most when a run has failed.
void report_failure_of(const dist::Job& job, const Config& config, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (job.rank() == 0) report_early_end(config.output, error);
    throw;
  }
}

}  // namespace

Launch::Launch(dist::Job& job, const Config& given, Trackers& trackers)
    : job_(job),
      trackers_(trackers),
      sets_template_(given.set_at.contains("data.chat_template")),
      lease_(job, checked_output(given), written_by_training(given)),
      folder_(read_run_folder(job, given.output)),
      start_(choose_training_start(job, given, folder_)),
      config_(start_.config) {
  require_model_and_data(config_);
}

void Launch::open(const Platform& platform, KnownBases& known) {
  platform_ = &platform;
  const ComputeChoice compute = compute_setting(platform.compute);
  const auto rehearse = [&](const OpenedBase& preview) {
    rehearse_training(job_, start_, folder_, preview, {.compute = compute, .obeys_time_limit = true});
  };
  const OpenedBase& base = base_.emplace(open_base(job_, start_, rehearse, known));
  if (!start_.checkpoint) require_trained_base(start_, base);
  config_ = settle_training(start_, folder_, base.spec, compute);
  const bool new_template = asks_for_new_template(start_, sets_template_);
  data_ = read_data(job_, config_, start_, base, DataParts::kTrainAndEval, new_template);
  stores_.emplace_back(*data_.train);
  if (data_.eval) stores_.emplace_back(*data_.eval);

  record_ = new_record(job_, config_, start_, base, data_);
  const bool is_own = start_.checkpoint && dist::rank_zero_finds(job_, [&] {
                        return is_own_checkpoint(config_.output, start_.checkpoint->folder());
                      });
  Progress progress;
  if (start_.checkpoint) {
    const Json accepted = is_own && folder_.config_is_as_written ? folder_.settings : Json();
    progress = resume_under(config_, record_, &stores_.front(), start_, accepted, new_template);
    info("Resuming from step {} of {}, in {}", progress.step, progress.total_steps(config_), start_.location);
  } else {
    progress.take_data(config_, stores_.front());
  }
  built_ =
      build_model(platform, config_, start_, base, data_, /*fresh_adapter=*/true, /*computes_loss=*/true);
  require_reference(config_, start_, built_);
  progress.curve(config_).check();
  rate_factors(config_.optimizer, model().adapter().parameters);
  record_.vocabulary = built_.vocabulary;

  objective_ = make_objective(config_.objective, model().spec(), platform.device(), data_.stop_tokens);
  training_.emplace(Training{.config = config_,
                             .model = model(),
                             .objective = *objective_,
                             .train = *data_.train,
                             .eval = data_.eval,
                             .scored_on = scored_on(config_, base, data_),
                             .base = computed_on(config_, base),
                             .progress = progress,
                             .resumed = start_.checkpoint.get(),
                             .is_saved = is_own,
                             .record = record_state(record_),
                             .attachments = record_tensors(record_),
                             .after_pass = [this] {
                               require_finite_start(start_);
                               start_.tensors.reset();
                             }});
  is_idle_ = has_nothing_to_do(*training_, folder_);
  outcome_ = {progress.ending(config_).value_or(Ending::interrupted), progress, folder_.summary};
  if (start_.checkpoint) start_.checkpoint->close_files();
}

std::vector<const TokenStore*> Launch::stores() const {
  std::vector<const TokenStore*> all;
  all.reserve(stores_.size());
  for (const TokenStore& store : stores_) all.push_back(&store);
  return all;
}

Candidate Launch::candidate() const {
  const Hardware hardware = platform().hardware();
  return {config_, *base_, built_, hardware, training_workload(hardware, config_, model(), stores())};
}

Trained Launch::trained() const {
  return {.config = config_,
          .base = *base_,
          .built = built_,
          .tokenizer = data_.tokenizer.files,
          .record = &record_,
          .origin = {.date = data_.date},
          .asker = Asker::training};
}

void Launch::load(int expert_size) {
  // Now, rather than fail after training. What needs no values comes before any SVD that they start from.
  dist::on_rank_zero(job_, "checking the outputs", [&] {
    check_export(trained());
    if (may_merge()) check_merge_settings(trained());
    return "";
  });
  load_adapter(platform(), config_, start_, *base_, built_, expert_size);
  start_.share.clear();
  std::ranges::move(saved_shifts(model()), std::back_inserter(training_->attachments));
  if (start_.checkpoint) start_.checkpoint->close_files();
  dist::on_rank_zero(job_, "checking the merge", [&] {
    if (may_merge()) check_merge(trained());
    return "";
  });
  if (!is_idle_ && config_.generate.samples > 0)
    training_->samples = &samples_.emplace(job_, config_, model_facts(config_, start_, *base_), data_);
}

void Launch::announce() const {
  announce_training(platform(), config_, model(), stores(), training_->progress);
}

void Launch::check_memory() const {
  check_training_memory(platform().hardware(), config_, model(), stores());
}

void Launch::begin(const Launch* sibling) {
  begin_launch(job_, config_, start_, training_->progress);
  // A shifted base is made from the original weights at every launch, so those are what is saved.
  const BaseLayout layout =
      built_.shifts ? model().layout().with_storage(Storage::automatic) : model().layout();
  if (!config_.checkpoint.save_base.value_or(!built_.shifts && layout.changes_bits())) return;
  save_base(job_, platform().device(), *platform().kernels, layout, saved_base_folder(config_.output),
            base_->identity, sibling ? saved_base_folder(sibling->config_.output) : "");
}

void Launch::start_tracking() {
  const bool is_foreign = start_.checkpoint && !training_->is_saved;
  const bool replaces_ended_run = !start_.checkpoint && !folder_.summary.is_null();
  tracked_.emplace(trackers_, config_, record_,
                   TrackedStart{.resumed_at = start_.checkpoint ? training_->progress.step : -1,
                                .is_new_history = is_foreign || replaces_ended_run,
                                .is_idle = is_idle_});
}

void Launch::train(Engine& engine, const TrainingPlan& plan, Trace* trace) {
  start_tracking();
  report_failure_of(job_, config_,
                    [&] { outcome_ = upcast::train(engine, *training_, plan, trace, lease_); });
  dist::on_rank_zero(job_, "writing the summary", [&] {
    if (config_.train.trace) write_own_file(config_.output, kTraceFile, outcome_.trace);
    journal_warnings(config_.output, outcome_.progress.step);
    if (outcome_.has_diverged()) journal_failure(config_.output, diverged_error(outcome_.progress).what());
    write_summary(config_, outcome_, /*outputs_written=*/false);
    return "";
  });
}

void Launch::move_parameters_to(at::Device device) {
  for (size_t set = 0; set < model().adapters().size(); ++set)
    built_.model->adapter(set).parameters.move_to(device);
}

const Outcome& Launch::finish() {
  if (is_idle_) {
    info("There is nothing to train");
    start_tracking();
    if (job_.rank() == 0 && (folder_.settings.is_null() || folder_.result_is_best != result_is_best(config_)))
      write_own_file(config_.output, kConfigFile, config_yaml(config_));
  }
  const OwedOutputs owed = outputs_owed(job_, config_, outcome_, folder_, is_idle_);
  report_failure_of(job_, config_, [&] {
    try {
      write_owed_outputs(platform(), trained(), outcome_.progress, owed, data_, is_idle_);
    } catch (const StoppedError&) {
      tracked_->end(RunState::stopped);
      throw;
    }
  });

  const bool has_changed = !is_idle_ || owed.adapter || owed.merge;
  dist::on_rank_zero(job_, "writing the report", [&] {
    write_summary(config_, outcome_, /*outputs_written=*/true);
    const fs::path report = config_.output / kReportFile;
    if (has_changed || !fs::exists(report) ||
        fs::last_write_time(report) < fs::last_write_time(config_.output / kSummaryFile))
      write_report(config_.output);
    print_stale_outputs(config_.output);
    if (!outcome_.has_diverged()) print_ending(config_, outcome_);
    remove_stop_file(config_);
    return "";
  });
  tracked_->end(outcome_.has_diverged()               ? RunState::failed
                : outcome_.ending == Ending::finished ? RunState::finished
                                                      : RunState::stopped);
  return outcome_;
}

}  // namespace upcast
