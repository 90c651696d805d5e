#include "src/run/owed_outputs.h"

#include "dist/together.h"
#include "src/support/error.h"
#include "src/train/parameter_values.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

// A merge cannot be resumed. So after one was stopped, a launch that has nothing to train ignores
// train.time_limit while it merges. Otherwise the job could requeue for ever.
void merge_after_training(const Platform& platform, const Trained& trained, const PreparedData& data,
                          bool idle) {
  dist::Job& job = platform.job;
  const fs::path stopped_once = notes_folder(trained.config.output) / "merge-was-stopped";
  const bool is_timed = !idle || !dist::rank_zero_finds(job, [&] { return fs::exists(stopped_once); });
  try {
    merge_adapter(platform, trained, data.eval,
                  [&] { return stop_reason(trained.config, job.rank() == 0, is_timed); });
  } catch (const StoppedError&) {
    dist::on_rank_zero(job, [&] {
      make_folders(stopped_once.parent_path());
      write_file(stopped_once, "");
      remove_stop_file(trained.config);
      return "";
    });
    throw;
  }
  if (job.rank() == 0) fs::remove(stopped_once);
}

}  // namespace

OwedOutputs outputs_owed(dist::Job& job, const Config& config, const Outcome& outcome,
                         const RunFolder& folder, bool idle) {
  const Progress& progress = outcome.progress;
  const int64_t step = progress.result_step(config);
  const bool finished = outcome.ending == Ending::finished;
  if (outcome.ending == Ending::interrupted || (outcome.has_diverged() && !progress.has_sound_step(step)))
    return {};
  const bool were_written = idle && folder.summary.value("finished", Json()) == true &&
                            folder.summary.value("result_step", Json(progress.step)) == step;
  const auto is_there = [&](const fs::path& output) {
    return were_written && dist::rank_zero_finds(job, [&] { return read_output(output).has_value(); });
  };
  return {config.adapter.type != AdapterType::full && !is_there(config.export_adapter.output),
          finished && config.merge.after_training && !(folder.merges && is_there(config.merge.output))};
}

void write_owed_outputs(const Platform& platform, Trained trained, const Progress& progress, OwedOutputs owed,
                        const PreparedData& data, bool idle) {
  if (!owed.adapter && !owed.merge) return;
  const Config& config = trained.config;
  const Parameters& parameters = trained.built.model->adapter().parameters;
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
    // Use that step's tokenizer files. They differ only if the chat template was changed after that step.
    if (record.text.tokenizer && !record.text.rewrite) trained.tokenizer = *record.text.tokenizer;
    trained.record = &record;
    trained.eval_loss = progress.best_evaluation->loss;
  }
  trained.origin.values = hash_parameters(platform.job, parameters);
  if (owed.adapter) export_adapter(platform, trained);
  if (owed.merge) merge_after_training(platform, trained, data, idle);
}

}  // namespace upcast
