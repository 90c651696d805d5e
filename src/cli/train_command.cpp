// upcast train: starts or resumes a run, and writes whatever it still owes of its outputs.
#include "src/base/save_base.h"
#include "src/checkpoint/manifest.h"
#include "src/checkpoint/together.h"
#include "src/cli/shared_config.h"
#include "src/model/adapter_defaults.h"
#include "src/run/ending.h"
#include "src/run/plan_changes.h"
#include "src/run/publish.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/parameter_values.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

void require_model_and_data(const Config& config) {
  require_key(config, "model.path");
  require_key(config, "data.train");
}

// Settles what depends on the hardware, the model and the run so far. The config does not change after this.
Config resolve(const ChosenAdapter& start, const RunFolder& folder, const Platform& platform,
               const ModelSpec& spec) {
  Config config = start.config;
  config.precision.compute = compute_setting(platform.compute);
  if (!config.named.contains("checkpoint.result") && start.checkpoint)
    config.checkpoint.result = folder.result;
  if (!start.exists()) default_adapter_for(spec, config);
  if (needs_loss_scaling(platform.compute) && !config.adapter.autocast_adapter_dtype) {
    throw InputError(
        "this run computes in fp16, which needs loss scaling, and that needs an fp32 adapter. Set "
        "adapter.autocast_adapter_dtype=true, or precision.compute=fp32, or bf16 where the device has it");
  }
  if (config.checkpoint.result == RunResult::best && !config.evaluates())
    throw InputError(
        "checkpoint.result is best, which needs data.eval. Give that, or set checkpoint.result=last");
  return config;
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
        on_rank_zero(job, [&] { return tokenizer_fingerprint(base.folders.tokenizer.string()); });
  }
  record.fingerprints["data.train"] = data.train->fingerprint;
  record.fingerprints["data.files"] = data.train_files;
  record.fingerprints.erase("data.eval");
  if (data.eval) record.fingerprints["data.eval"] = data.eval->fingerprint;
  return record;
}

// Progress::scored_on
std::string scored_on(const Config& config, const OpenedBase& base, const PreparedData& data) {
  if (!data.eval) return "";
  return Hasher()
      .add(data.eval->fingerprint)
      .add(base.identity.sampled)
      .add(base.identity.weights)
      .add(choice_name(config.model.storage))
      .hex();
}

// Whether this launch has nothing to train, to score or to undo.
bool is_idle(const Training& training, const RunFolder& folder) {
  const Progress& progress = training.progress;
  const bool other_evaluation =
      training.eval && !progress.scored_on.empty() && progress.scored_on != training.scored_on;
  return training.is_saved && progress.ending(training.config) && !other_evaluation &&
         summary_is_of(folder, training.config, progress);
}

// From here on the folder is that of a run under way. Returns whether it has the best step's checkpoint.
bool begin_launch(dist::Job& job, const Config& config, const ChosenAdapter& start) {
  return !from_rank_zero(job, "preparing the output", [&] {
            remove_own_file(config.output, kSummaryFile);
            write_own_file(config.output, kConfigFile, config_yaml(config));
            if (!start.checkpoint) return "";
            go_back_to(config.output, start.checkpoint->folder(), start.progress.step, branch_name(config));
            const std::optional<Progress::Score>& best = start.progress.best_evaluation;
            return best && (best->step == start.progress.step ||
                            fs::exists(checkpoint_folder(config.output, best->step)))
                       ? "yes"
                       : "";
          }).empty();
}

Outcome train_and_summarise(const Platform& platform, const Training& training, const OutputLease& lease) {
  const Config& config = training.config;
  Outcome outcome = train(platform, training, lease);
  from_rank_zero(platform.job, "writing the summary", [&] {
    if (config.train.trace) write_own_file(config.output, kTraceFile, outcome.trace);
    write_summary(config, outcome, /*outputs_written=*/false);
    return "";
  });
  return outcome;
}

// A merge cannot go on where it stopped. So once one has met train.time_limit, a launch that has nothing else
// to do lets it take longer, or the job could requeue for ever.
void merge_after_training(const Platform& platform, const Trained& trained, const PreparedData& data,
                          bool idle) {
  dist::Job& job = platform.job;
  const fs::path stopped_once = notes_folder(trained.config.output) / "merge-was-stopped";
  const bool is_timed =
      !idle || on_rank_zero(job, [&] { return fs::exists(stopped_once) ? "yes" : ""; }).empty();
  try {
    merge_adapter(platform, trained, data.eval,
                  [&] { return stop_reason(trained.config, job.rank() == 0, is_timed); });
  } catch (const StoppedError&) {
    on_rank_zero(job, [&] {
      make_folders(stopped_once.parent_path());
      write_file(stopped_once, "");
      remove_stop_file(trained.config);
      return "";
    });
    throw;
  }
  if (job.rank() == 0) fs::remove(stopped_once);
}

struct Owed {
  bool adapter = false;
  bool merge = false;
};

// Once a run has written its outputs, the user may have put other steps in their place, and those stay.
Owed outputs_owed(dist::Job& job, const Config& config, const Outcome& outcome, const RunFolder& folder,
                  bool idle) {
  const Progress& progress = outcome.progress;
  const int64_t step = progress.result_step(config);
  const bool finished = outcome.ending == Ending::finished;
  if (outcome.ending == Ending::interrupted ||
      (finished && progress.diverged && !progress.has_sound_step(step)))
    return {};
  const bool were_written = idle && folder.summary.value("finished", Json()) == true &&
                            folder.summary.value("result_step", Json(progress.step)) == step;
  const auto is_there = [&](const fs::path& output) {
    return were_written && on_rank_zero(job, [&] { return read_output(output) ? "yes" : "no"; }) == "yes";
  };
  return {!is_there(config.export_adapter.output),
          finished && config.merge.after_training && !(folder.merges && is_there(config.merge.output))};
}

// `trained` comes with the step that the model is at.
void publish_result(const Platform& platform, Trained trained, const Progress& progress, Owed owed,
                    const PreparedData& data, bool idle) {
  if (!owed.adapter && !owed.merge) return;
  const Config& config = trained.config;
  const Parameters& parameters = trained.built.model->parameters();
  const int64_t step = progress.result_step(config);
  trained.origin.step = step;
  trained.eval_loss = progress.eval_loss();
  RunRecord record;
  if (step != progress.step) {
    const auto checkpoint =
        open_checkpoint(platform.job, config.output, {CheckpointChoice::Kind::step, step}, OnDamage::fail);
    set_parameters(platform, parameters, *checkpoint, read_share(platform.job, *checkpoint));
    Json unused;
    record = read_record(*checkpoint, unused);
    // It has a template of its own only if that was changed since.
    if (record.text.tokenizer && !record.text.rewrite) trained.tokenizer = *record.text.tokenizer;
    trained.record = &record;
    trained.eval_loss = progress.best_evaluation->loss;
  }
  trained.origin.values = hash_parameters(parameters);
  if (owed.adapter) export_adapter(platform.job, trained);
  if (owed.merge) merge_after_training(platform, trained, data, idle);
}

// The curves help most when a run has failed.
template <class Work>
void reporting_failure(dist::Job& job, const Config& config, const Work& work) {
  try {
    work();
  } catch (const NumericalError&) {
    if (job.rank() == 0) write_report(config.output);
    throw;
  }
}

}  // namespace

int train_command(dist::Job& job, const Arguments& arguments) {
  const Config given = shared_config(job, arguments);
  if (!fs::exists(given.output) && given.checkpoint.from.kind != CheckpointChoice::Kind::path)
    require_model_and_data(given);
  const OutputLease lease(job, given.output, written_by_training(given));
  const RunFolder folder = read_run_folder(job, given.output);
  if (!folder.has_started) require_room_for_run(given.output);

  ChosenAdapter start = choose_start(job, given, folder);
  require_model_and_data(start.config);
  if (start.checkpoint) settle_resumed_settings(start);
  require_trained_tokenizer(job, start);
  const Platform platform(job, start.config);
  const OpenedBase base = open_base(job, start);
  if (!start.checkpoint) require_trained_base(start, base);
  const Config config = resolve(start, folder, platform, base.spec);
  const bool new_template = asks_for_new_template(start, given.set_at.contains("data.chat_template"));
  const PreparedData data = read_data(job, config, start, base, DataParts::kTrainAndEval, new_template);

  RunRecord record = new_record(job, config, start, base, data);
  const bool is_own =
      start.checkpoint && !on_rank_zero(job, [&] {
                             return is_own_checkpoint(config.output, start.checkpoint->folder()) ? "yes" : "";
                           }).empty();
  Progress progress{.examples = TokenStore(*data.train).size()};
  if (start.checkpoint) {
    const Json accepted = is_own && folder.config_is_as_written ? folder.settings : Json();
    progress = resume_under(config, record, progress.examples, start, accepted, new_template);
    info("Resuming from step {} of {}, in {}", progress.step, progress.total_steps(config), start.location);
  }
  platform.check_attention(base.spec);
  const BuiltModel built = build_model(platform, config, start, base, data, /*fresh_adapter=*/true);
  start.share.clear();
  record.vocabulary = built.vocabulary;

  // Whatever would refuse the outputs at the end refuses now.
  const Trained last{config, base,           built, data.tokenizer.files, &record, {.date = data.date},
                     {},     Asker::training};
  from_rank_zero(job, "checking the outputs", [&] {
    check_export(last);
    if (config.merge.after_training) check_merge(last);
    return "";
  });

  Training training{.config = config,
                    .model = *built.model,
                    .train = *data.train,
                    .eval = data.eval,
                    .scored_on = scored_on(config, base, data),
                    .progress = progress,
                    .resumed = start.checkpoint.get(),
                    .is_saved = is_own,
                    .record = record_state(record),
                    .attachments = record_tensors(record),
                    .after_pass = [&] {
                      require_finite_start(start);
                      start.tensors.reset();
                    }};
  const bool idle = is_idle(training, folder);
  Outcome outcome{progress.ending(config).value_or(Ending::interrupted), progress, folder.summary};
  if (idle) {
    info("There is nothing to train");
    if (job.rank() == 0 && (folder.settings.is_null() || folder.result_is_best != result_is_best(config)))
      write_own_file(config.output, kConfigFile, config_yaml(config));
  } else if (!begin_launch(job, config, start)) {
    training.progress.best_evaluation.reset();  // a step that is gone cannot be the result
    training.progress.evaluations_since_best = 0;
  }
  if (!idle && config.checkpoint.save_base.value_or(built.model->layout().changes_bits()))
    save_base(job, platform.device(), *platform.kernels, built.model->layout(),
              saved_base_folder(config.output), base.identity);

  reporting_failure(job, config, [&] {
    if (!idle) outcome = train_and_summarise(platform, training, lease);
    publish_result(platform, last, outcome.progress, outputs_owed(job, config, outcome, folder, idle), data,
                   idle);
  });
  from_rank_zero(job, "writing the report", [&] {
    write_summary(config, outcome, /*outputs_written=*/true);
    write_report(config.output);
    print_stale_outputs(config.output);
    return "";
  });
  const bool interrupted = outcome.ending == Ending::interrupted;
  if (job.rank() == 0 && !interrupted) remove_stop_file(config);
  print_ending(config, outcome);
  if (job.rank() == 0) remove_stop_file(config);
  return interrupted ? kExitRunAgain : kExitFinished;
}

}  // namespace upcast
