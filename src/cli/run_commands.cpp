// The commands that work on a run: train, eval, merge and export.
#include "src/base/save_base.h"
#include "src/cli/commands.h"
#include "src/cli/merge_run.h"
#include "src/report/html_report.h"
#include "src/report/metrics_file.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/train/evaluation.h"
#include "src/train/trainer.h"

namespace upcast {
namespace {

Config shared_config(dist::Job& job, const Arguments& arguments) {
  Config config = load_config(arguments.target, arguments.overrides);
  job.set_timeout(config.parallel.timeout);
  Config compared = config;
  compared.cache_dir.clear();  // only rank 0's is used, and its default depends on the environment
  require_agreement(job, "config", hash_hex(config_yaml(compared)));
  return config;
}

std::optional<int64_t> step_of(const Run& run) {
  return run.checkpoint() ? std::optional(run.checkpoint()->state().step) : std::nullopt;
}

void write_report(const dist::Job& job, const Config& config) {
  if (job.rank() == 0 && fs::exists(config.output / kMetricsFileName)) {
    write_html_report(config.output, config.merge.output / kMergeReportFile);
  }
}

// The curves help most when a run has diverged.
Outcome train_or_report(const Platform& platform, const Run& run, const OutputLease& lease) {
  try {
    return train(platform, run, lease);
  } catch (const NumericalError&) {
    write_report(platform.job, run.config());
    throw;
  }
}

}  // namespace

int train_command(dist::Job& job, const Arguments& arguments) {
  const Config given = shared_config(job, arguments);
  require_key(given, "model.path");
  require_key(given, "data.train");
  const Platform platform(job, given);
  if (needs_loss_scaling(platform.compute) && !given.adapter.autocast_adapter_dtype) {
    throw InputError(
        "this run computes in fp16, which needs loss scaling, and that needs an fp32 adapter. Set "
        "adapter.autocast_adapter_dtype=true, or precision.compute=fp32, or bf16 where the device has it");
  }
  const OutputLease lease(job, given.output);
  const Run run(platform, given, Purpose::train);
  const Config& config = run.config();

  // A run that is repeated or extended replaces its own merged model, as it does its adapter.
  MergeConfig merge = config.merge;
  merge.overwrite |= run.checkpoint() && is_within(merge.output, config.output);
  // Whatever would refuse the results at the end refuses now.
  from_rank_zero(job, "checking the output", [&] {
    const StagedFolder trial(config.output / "adapter", ".upcast");
    if (merge.after_training) check_merge(run, merge);
    write_file_atomically(config.output / "config.yaml", config_yaml(config));
    fs::remove(config.output / "summary.json");  // it would call an extended run finished, if that run died
    return "";
  });
  if (config.checkpoint.save_base.value_or(run.model().layout().changes_bits())) {
    const dist::Job::LongWork patience(job, "saving the base");
    save_base(job, platform.device(), *platform.kernels, run.model().layout(), run.saved_base(),
              run.fingerprints().at("model.path"));
  }

  const Outcome outcome = train_or_report(platform, run, lease);
  if (outcome.ending == Ending::finished && merge.after_training)
    merge_run(platform, run, merge, outcome.step);
  write_report(job, config);
  return outcome.ending == Ending::interrupted ? kExitRunAgain : kExitFinished;
}

int eval_command(dist::Job& job, const Arguments& arguments) {
  const Config config = shared_config(job, arguments);
  const Platform platform(job, config);
  const Run run(platform, config, Purpose::eval);
  const Evaluation evaluation =
      evaluate_model(platform, run.config(), run.model(), TokenStore(*run.data().eval));
  run.require_finite_start();
  Json result = {{"eval_loss", evaluation.loss}, {"eval_tokens", evaluation.tokens}};
  if (const auto step = step_of(run)) result["step"] = *step;
  if (job.rank() == 0) fmt::print("{}\n", result.dump());
  return kExitFinished;
}

int merge_command(dist::Job& job, const Arguments& arguments) {
  const Config config = shared_config(job, arguments);
  const Platform platform(job, config);
  const Run run(platform, config, Purpose::merge);
  merge_run(platform, run, config.merge, step_of(run));
  write_report(job, config);
  return kExitFinished;
}

int export_command(dist::Job& job, const Arguments& arguments) {
  Config config = shared_config(job, arguments);
  // Nothing is computed, so this also works on a login node without the run's GPU.
  Config on_cpu = config;
  on_cpu.parallel.device = DeviceChoice::cpu;
  const Platform platform(job, on_cpu);
  const Run run(platform, std::move(config), Purpose::export_adapter);
  export_adapter(job, run, step_of(run),
                 run.checkpoint() ? run.checkpoint()->state().eval_loss : std::nullopt);
  return kExitFinished;
}

}  // namespace upcast
