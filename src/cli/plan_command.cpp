// upcast plan: the memory model's answer for any hardware, from the model's config.json alone.
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "src/cli/commands.h"
#include "src/config/settings.h"
#include "src/data/prepare.h"
#include "src/model/adapter_defaults.h"
#include "src/model/families.h"
#include "src/run/run_folder.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/engine.h"
#include "src/train/overview.h"

namespace upcast {
namespace {

constexpr double kGiB = 1 << 30;

std::optional<double> option(const Arguments& arguments, const std::string& name, bool whole = true) {
  const auto found = arguments.options.find(name);
  if (found == arguments.options.end()) return std::nullopt;
  const std::string& text = found->second;
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  constexpr double kLargest = 1 << 20;
  if (error != std::errc() || end != text.data() + text.size() || !(value > 0 && value <= kLargest) ||
      (whole && value != std::floor(value))) {
    throw InputError("--{} is '{}', and must be a positive {}", name, text,
                     whole ? "whole number" : "number of GiB");
  }
  return value;
}

// This machine, unless --gpu-memory describes another.
Hardware hardware_for(dist::Job& job, const Config& config, const Arguments& arguments) {
  constexpr int kUsualNode = 8;
  constexpr int kHopper = 90;
  Hardware hardware;
  if (const auto memory = option(arguments, "gpu-memory", /*whole=*/false)) {
    const auto capability = static_cast<int>(option(arguments, "capability").value_or(kHopper));
    hardware = {.device = at::kCUDA,
                .compute = choose_compute(config.precision.compute, at::kCUDA, capability),
                .memory_bytes = static_cast<int64_t>(*memory * kGiB)};
  } else if (arguments.options.contains("capability")) {
    throw InputError("--capability describes another GPU, so it needs --gpu-memory too");
  } else {
    hardware = hardware_of(Platform(job, config));
  }
  if (const auto ranks = option(arguments, "ranks")) {
    hardware.ranks = static_cast<int>(*ranks);
    hardware.node_size = hardware.ranks % kUsualNode == 0 ? kUsualNode : hardware.ranks;
  }
  hardware.node_size = static_cast<int>(option(arguments, "ranks-per-node").value_or(hardware.node_size));
  if (hardware.ranks % hardware.node_size != 0) {
    throw InputError("--ranks-per-node is {}, which does not divide the {} rank(s)", hardware.node_size,
                     hardware.ranks);
  }
  if (hardware.device == at::kCPU)
    hardware.memory_bytes = hardware.memory_bytes * job.local_size() / hardware.node_size;
  return hardware;
}

// What one walk gathers, given that the last two units are still there.
int64_t gathered_per_walk(const Model& model, const std::vector<int64_t>& sizes) {
  std::array<int, 2> held = {-1, -1};
  int64_t bytes = 0;
  for (const Visit& visit : visits_of(model, /*with_backward=*/true)) {
    if (visit.unit < 0 || visit.unit == held[0]) continue;
    if (visit.unit != held[1]) bytes += sizes[visit.unit];
    held = {visit.unit, held[0]};
  }
  return bytes;
}

}  // namespace

int plan_command(dist::Job& job, const Arguments& arguments) {
  Config config = load_config(arguments.target, arguments.overrides);
  const Json recorded = read_run_folder(job, config.output).settings;
  if (!recorded.is_null()) {
    // The other keys are those of the run, but this one may be planned for other hardware.
    const Compute compute = config.precision.compute;
    config = with_recorded_settings(config, recorded, (config.output / kConfigFile).string());
    if (!arguments.options.empty()) config.precision.compute = compute;
  } else if (config.adapter.init_from) {
    adopt_init_from(config);
  }
  require_key(config, "model.path");
  const Hardware hardware = hardware_for(job, config, arguments);
  if (job.rank() != 0) return kExitFinished;

  const BaseSource source = BaseSource::from_config(resolve_model(config, ModelFiles::kConfigOnly).model);
  const ModelSpec spec = read_model_spec(source.config());
  if (recorded.is_null() && !config.adapter.init_from) default_adapter_for(spec, config);
  Vocabulary vocabulary{spec.vocabulary};
  for (size_t i = 0; i < config.model.new_tokens.size(); ++i) vocabulary.fresh.push_back(vocabulary.rows++);
  const Model model(source, config.model.storage, config.adapter, vocabulary);

  int64_t length = config.data.max_length.value_or(DataConfig::kUsualLength);
  if (spec.position_rows > 0) length = std::min(length, spec.position_rows - spec.position_offset);
  if (spec.encoder) length += config.data.max_target_length.value_or(length);
  const int64_t examples = (config.train.global_batch_size + hardware.ranks - 1) / hardware.ranks;
  const MemoryModel memory(model, config, hardware,
                           {.longest_example = length, .rank_tokens = examples * length});
  const MemoryPlan plan = memory.choose();
  const MemoryEstimate bytes = memory.estimate(plan);

  fmt::print(
      "An estimate for {} {} rank(s) computing in {}, each with {} example(s) of {} tokens per "
      "update.\n{}.\n\nPer rank:\n",
      hardware.ranks, hardware.device == at::kCUDA ? "GPU" : "CPU", compute_name(hardware.compute), examples,
      length, describe(plan));
  const auto line = [](const char* kind, int64_t size) {
    if (size > 0) fmt::print("  {:<16} {:>10} {:>15}\n", kind, human_bytes(size), size);
  };
  line("base", bytes.base);
  line("gather buffers", bytes.gather_buffers);
  line("adapter", bytes.adapter);
  line("gradients", bytes.gradients);
  line("moments", bytes.moments);
  line("activations", bytes.activations);
  line("scratch", bytes.scratch);
  line("program", bytes.program);
  line("total", bytes.total());
  line("usable", hardware.usable_bytes());
  if (hardware.ranks > 1) {
    fmt::print("\nTraffic per rank and update:\n");
    line("gathered",
         plan.shard_size > 1 ? memory.rounds(plan) * gathered_per_walk(model, memory.unit_sizes()) : 0);
    line("all-reduced", bytes.gradients);
  }

  if (memory.fits(plan)) {
    fmt::print("\nIt fits.\n");
  } else {
    fmt::print("\nIt does not fit. Try {}.\n", fmt::join(memory.advice(plan), "; "));
  }
  if (config.train.global_batch_size < hardware.ranks) {
    fmt::print("Only {} ranks get an example: raise train.global_batch_size.\n",
               config.train.global_batch_size);
  }
  return kExitFinished;
}

}  // namespace upcast
