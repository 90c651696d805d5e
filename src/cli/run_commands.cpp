// The commands that use a trained adapter: eval, merge and export. They are safe while the run trains.
#include "src/cli/use_adapter.h"
#include "src/objective/objectives.h"
#include "src/run/ending.h"
#include "src/run/publish.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/evaluation.h"
#include "src/train/parameter_values.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

void require_something_to_write(const ChosenAdapter& chosen, std::string_view verb) {
  if (!chosen.exists()) {
    throw InputError("there is no adapter to {}: {} holds no checkpoint, and adapter.init_from is not set",
                     verb, chosen.config.output.string());
  }
  if (chosen.progress.diverged) {
    throw NumericalError(
        "the run diverged, so step {} is not its result. "
        "To {} a step all the same, name it in checkpoint.from",
        chosen.progress.step, verb);
  }
  require_finite_start(chosen);
}

Trained trained_adapter(dist::Job& job, const ChosenAdapter& chosen, const OpenedBase& base,
                        const BuiltModel& built, const PreparedData& data) {
  Origin origin = chosen.origin;
  // An exported adapter that is used because its checkpoint is gone keeps the hash that it recorded. Hashing
  // it again could give another, because the export may have converted its values for PEFT.
  if (chosen.checkpoint || !origin.step)
    origin.values = hash_parameters(job, built.model->adapter().parameters);
  origin.date = data.date;
  return {chosen.config,
          base,
          built,
          data.tokenizer.files,
          chosen.record ? &*chosen.record : nullptr,
          origin,
          chosen.eval_loss,
          chosen.asker};
}

void report_outputs(const dist::Job& job, const Config& config) {
  if (job.rank() != 0) return;
  print_stale_outputs(config.output);
  write_report(config.output);
}

}  // namespace

int eval_command(dist::Job& job, const Arguments& arguments) {
  const ChosenAdapter chosen = choose(job, arguments);
  const Config& config = chosen.config;
  if (!config.evaluates())
    throw InputError("`upcast eval` needs data.eval: a file, or a fraction of data.train to hold out");
  if (!chosen.exists())
    info("{} holds no checkpoint, and adapter.init_from is not set: scoring the base model",
         config.output.string());
  const bool new_template = takes_new_template(chosen);
  const Platform platform(job, config);
  const auto read = [&](const OpenedBase& model) {
    return read_data(job, config, chosen, model, DataParts::kEvalOnly, new_template);
  };
  const OpenedBase base = open_trained_base(job, chosen, read);
  const PreparedData data = read(base);
  const BuiltModel built =
      build_model(platform, config, chosen, base, data, /*fresh_adapter=*/false, /*computes_loss=*/true);
  require_reference(config, chosen, built);
  load_adapter(platform, config, chosen, base, built,
               expert_size_to_evaluate(platform, config, *built.model, data.eval));
  if (built.reference != Reference::none && !chosen.record)
    info("Without a run, the model is its own reference, so its rewards are zero");

  const auto objective =
      make_objective(config.objective, built.model->spec(), platform.device(), data.stop_tokens);
  TaskRunner examples = evaluation_data(platform, config, *objective, *data.eval);
  const Evaluation evaluation = evaluate_model(platform, config, *built.model, examples).at(0);
  require_finite_start(chosen);
  Json result = {{"eval_loss", evaluation.loss}};
  for (const auto& [name, value] : evaluation.metrics) result["eval_" + name] = value;
  if (!config.objective.scores()) result["eval_tokens"] = evaluation.counts.supervised;
  if (config.objective.type != ObjectiveType::sft) result["eval_examples"] = evaluation.counts.examples;
  if (chosen.origin.step) result["step"] = *chosen.origin.step;
  if (job.rank() == 0) fmt::print("{}\n", result.dump());
  return kExitFinished;
}

int merge_command(dist::Job& job, const Arguments& arguments) {
  const ChosenAdapter chosen = choose(job, arguments);
  const Config& config = chosen.config;
  require_something_to_write(chosen, "merge");
  const bool new_template = takes_new_template(chosen);
  const Platform platform(job, config);
  const auto read = [&](const OpenedBase& model) {
    try {
      return read_data(job, config, chosen, model,
                       config.evaluates() ? DataParts::kEvalOnly : DataParts::kTokenizerOnly, new_template);
    } catch (const InputError& error) {
      if (!config.evaluates()) throw;
      throw InputError(
          "{}\nA merge reads data.eval only to check its loss. To go without, add data.eval= "
          "train.eval_every= train.eval_strategy= train.early_stopping=",
          error.what());
    }
  };
  const OpenedBase base = open_trained_base(job, chosen, read, /*merges=*/true);
  const PreparedData data = read(base);
  const BuiltModel built = build_model(platform, config, chosen, base, data, /*fresh_adapter=*/false,
                                       /*computes_loss=*/chosen.record.has_value());
  load_adapter(platform, config, chosen, base, built,
               expert_size_to_evaluate(platform, config, *built.model, data.eval));

  // The STOP file and a time limit in the config are meant for training.
  merge_adapter(platform, trained_adapter(job, chosen, base, built, data), data.eval, [&] {
    return stop_reason(config, /*watches_output=*/false, config.on_command_line("train.time_limit"));
  });
  report_outputs(job, config);
  return kExitFinished;
}

int export_command(dist::Job& job, const Arguments& arguments) {
  const ChosenAdapter chosen = choose(job, arguments);
  const Config& config = chosen.config;
  if (config.adapter.type == AdapterType::full)
    throw InputError(
        "adapter.type is full, so there is no adapter to export. `upcast merge` writes the trained model");
  require_something_to_write(chosen, "export");
  const fs::path& folder = config.export_adapter.output;
  if (chosen.tensors && real_path(chosen.tensors->folder()) == real_path(folder)) {
    info("{} is that adapter, and stays as it is", folder.string());
    return kExitFinished;
  }
  if (!chosen.record && read_run_folder(job, config.output).has_started &&
      !config.on_command_line("export.output")) {
    throw InputError(
        "{} is for the adapter of the run in {}, and {} is another. Name a folder in export.output",
        folder.string(), config.output.string(), chosen.location);
  }
  const bool new_template = takes_new_template(chosen);
  // Nothing is computed, so this also works on a login node without the run's GPU.
  Config on_cpu = config;
  on_cpu.parallel.device = DeviceChoice::cpu;
  const Platform platform(job, on_cpu);
  const auto read = [&](const OpenedBase& model) {
    return read_data(job, config, chosen, model, DataParts::kTokenizerOnly, new_template);
  };
  const OpenedBase base = open_trained_base(job, chosen, read);
  const PreparedData data = read(base);
  const BuiltModel built = build_model(platform, config, chosen, base, data, /*fresh_adapter=*/false);
  load_adapter(platform, config, chosen, base, built, /*expert_size=*/1);
  export_adapter(platform, trained_adapter(job, chosen, base, built, data));
  report_outputs(job, config);
  return kExitFinished;
}

}  // namespace upcast
