#include "src/cli/merge_run.h"

#include "src/checkpoint/manifest.h"
#include "src/train/evaluation.h"

namespace upcast {
namespace {

MergeOptions options_of(const Run& run, const MergeConfig& settings) {
  const Config& config = run.config();
  MergeOptions options{
      .settings = settings,
      .seed = static_cast<uint64_t>(config.train.seed),
      .tokenizer = run.data().tokenizer.folder,
      .protected_folders = {checkpoints_folder(config.output), config.output / "adapter", run.saved_base()}};
  if (config.adapter.init_from) options.protected_folders.push_back(*config.adapter.init_from);
  return options;
}

}  // namespace

void check_merge(const Run& run, const MergeConfig& settings) {
  run.model().check_mergeable();
  check_merge_output(run.source(), options_of(run, settings));
}

void merge_run(const Platform& platform, const Run& run, const MergeConfig& settings,
               std::optional<int64_t> step) {
  const Config& config = run.config();
  MergeOptions options = options_of(run, settings);
  options.step = step;
  const std::vector<WeightEdit> edits = run.model().merge_edits(options);
  MergeReport report =
      merge_model(platform.job, platform.device(), *platform.kernels, run.model().layout(), edits, options);

  std::optional<MergeLosses> losses;
  if (run.data().eval) {
    const TokenStore store(*run.data().eval);
    const auto loss_of = [&](const Model& model) {
      return evaluate_model(platform, config, model, store).loss;
    };
    const int64_t rows = run.vocabulary().rows;
    losses = {.base = loss_of(*plain_model(platform, run.source(), config.model.storage, rows)),
              .adapted = loss_of(run.model()),
              .merged = loss_of(*plain_model(platform, BaseSource::from_folder(settings.output),
                                             Storage::automatic, rows))};
  }
  if (platform.job.rank() == 0) finish_merge_report(std::move(report), losses);
}

}  // namespace upcast
