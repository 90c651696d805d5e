#include "src/run/training_start.h"

#include "src/peft/adapter_defaults.h"
#include "src/run/plan_changes.h"
#include "src/run/set_up.h"
#include "src/support/error.h"

namespace upcast {

ChosenAdapter choose_training_start(dist::Job& job, const Config& given, const RunFolder& folder) {
  if (!folder.has_started) require_room_for_run(given.output);
  ChosenAdapter start = choose_start(job, given, folder);
  require_key(start.config, "model.path");
  if (start.checkpoint) settle_resumed_settings(start);
  require_trained_tokenizer(job, start);
  return start;
}

Config settle_training(const ChosenAdapter& start, const RunFolder& folder, const ModelSpec& spec,
                       ComputeChoice compute) {
  Config config = start.config;
  config.precision.compute = compute;
  if (!config.named.contains("checkpoint.result") && start.checkpoint)
    config.checkpoint.result = folder.result;
  if (config.train.max_steps) RateCurve{config.optimizer, *config.train.max_steps}.check();
  if (!start.exists()) default_adapter_for(spec, config);
  if (compute == ComputeChoice::fp16 && !config.adapter.autocast_adapter_dtype) {
    throw InputError(
        "this run computes in fp16, which needs loss scaling, and that needs an fp32 adapter. Set "
        "adapter.autocast_adapter_dtype=true, or precision.compute=fp32, or bf16 where the device has it");
  }
  if (config.checkpoint.result == RunResult::best && !config.evaluates())
    throw InputError(
        "checkpoint.result is best, which needs data.eval. Give that, or set checkpoint.result=last");
  if (config.generate.samples > 0 && !config.evaluates())
    throw InputError(
        "generate.samples are taken at each evaluation, which needs data.eval. Give that, or set "
        "generate.samples=0");
  return config;
}

}  // namespace upcast
