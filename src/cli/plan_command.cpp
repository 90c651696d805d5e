// upcast plan: the memory model's answer for any hardware, without the model's weights.
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "dist/together.h"
#include "kernels/arithmetic.h"
#include "src/cli/plan_full.h"
#include "src/cli/shared_config.h"
#include "src/config/sources.h"
#include "src/data/batching.h"
#include "src/data/data_files.h"
#include "src/data/tokenizer_entry.h"
#include "src/engine/memory_check.h"
#include "src/engine/precision.h"
#include "src/model/families/registry.h"
#include "src/objective/objectives.h"
#include "src/run/cohort.h"
#include "src/run/rehearsal.h"
#include "src/run/training_start.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"
#include "src/train/overview.h"

namespace upcast {
namespace {

constexpr double kGiB = 1 << 30;
constexpr double kGiga = 1e9;
constexpr double kTera = 1e12;

// Without a unit it is a count.
std::optional<double> option(const Arguments& arguments, const std::string& name,
                             const char* unit = nullptr) {
  const auto found = arguments.options.find(name);
  if (found == arguments.options.end()) return std::nullopt;
  const std::string& text = found->second;
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  constexpr double kLargest = 1 << 20;
  if (error != std::errc() || end != text.data() + text.size() || !(value > 0 && value <= kLargest) ||
      (unit == nullptr && value != std::floor(value))) {
    throw InputError("--{} is '{}', and must be a positive {}", name, text,
                     unit == nullptr ? "whole number" : fmt::format("number of {}", unit));
  }
  return value;
}

bool describes_hardware(const Arguments& arguments) {
  return std::ranges::any_of(std::array{"gpu-memory", "capability", "ranks", "ranks-per-node"},
                             [&](const char* name) { return arguments.options.contains(name); });
}

// The local hardware, unless the command's options describe another.
Hardware hardware_for(dist::Job& job, const Config& config, const Arguments& arguments) {
  constexpr int kUsualNode = 8;
  constexpr int kHopper = 90;
  Hardware hardware;
  if (const auto memory = option(arguments, "gpu-memory", "GiB")) {
    const auto capability = static_cast<int>(option(arguments, "capability").value_or(kHopper));
    hardware = {.device = at::kCUDA,
                .compute = choose_compute(config.precision.compute, at::kCUDA, capability),
                .memory_bytes = static_cast<int64_t>(*memory * kGiB)};
  } else if (arguments.options.contains("capability")) {
    throw InputError("--capability describes another GPU, so it needs --gpu-memory too");
  } else {
    hardware = Platform(job, config).hardware();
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
  const Speeds usual = usual_speeds(hardware.device);
  hardware.speeds = {option(arguments, "tflops", "TFLOP/s").value_or(usual.flops / kTera) * kTera,
                     option(arguments, "link-speed", "GB/s").value_or(usual.link / kGiga) * kGiga,
                     option(arguments, "network-speed", "GB/s").value_or(usual.network / kGiga) * kGiga};
  return hardware;
}

// Why the data cannot be read locally. Empty if it can.
std::string why_no_data(const Config& config) {
  if (config.data.train.empty()) return "data.train is not set";
  Python unused;
  for (const auto& [key, patterns] :
       {std::pair{"data.train", &config.data.train}, {"data.eval", &config.data.eval.sources}}) {
    for (const std::string& pattern : files_of(*patterns)) {
      if (pattern.starts_with("hf://")) return fmt::format("a plan does not download {}", pattern);
      if (std::error_code ignored; fs::exists(pattern, ignored)) continue;
      try {
        find_data_files(unused, key, {pattern});
      } catch (const InputError&) {
        return fmt::format("{} is not here", pattern);
      }
    }
  }
  return "";
}

struct Planned {
  OpenedBase base;
  Rehearsal rehearsal;
  std::string why_no_data;  // set if data.max_length is auto and the data could not be read
};

// A dry run of `train`. It reads the data only if data.max_length is auto, when the data decides the length.
Planned rehearse(dist::Job& job, const ChosenAdapter& start, const RunFolder& folder) {
  const Config& config = start.config;
  std::string why =
      config.data.max_length ? "" : dist::on_rank_zero(job, [&] { return why_no_data(config); });
  const bool reads_data = !config.data.max_length && why.empty();
  const OpenedBase base =
      preview_base(job, start, reads_data ? ModelFiles::kNoWeights : ModelFiles::kConfigOnly);
  if (reads_data) {
    try {
      return {base, rehearse_training(job, start, folder, base, {})};
    } catch (const InputError& error) {
      // The user may have copied only the model's config.json, without its tokenizer. Then
      // plan without the data.
      if (start.record || !lacks_weights(config) || has_tokenizer(base.folders.tokenizer)) throw;
      Rehearsal without = rehearse_training(job, start, folder, base, {.reads_data = false});
      warn("{}", error.what());
      return {base, std::move(without), "it cannot be read with this model's folder"};
    }
  }
  return {base, rehearse_training(job, start, folder, base, {.reads_data = false}), std::move(why)};
}

// The length in tokens to assume for every example when the data is not read.
int64_t assumed_length(const Planned& planned, bool say) {
  const DataConfig& data = planned.rehearsal.config.data;
  const ModelSpec& spec = planned.base.spec;
  int64_t length = data.max_length.value_or(DataConfig::kUsualLength);
  const std::optional<int64_t> context = model_context(spec, planned.base.source.config());
  if (context && (!data.max_length || spec.position_rows > 0)) length = std::min(length, *context);
  if (say && !data.max_length) {
    fmt::print("Without data ({}), data.max_length: auto is taken as {}{}.\n",
               printable_line(planned.why_no_data), length,
               length < DataConfig::kUsualLength ? ", the model's context" : "");
  }
  return spec.encoder ? length + data.max_target_length.value_or(length) : length;
}

void print_bytes(const char* kind, int64_t size) {
  if (size > 0) fmt::print("  {:<16} {:>10} {:>15}\n", kind, human_bytes(size), size);
}

// `say` is whether to print what it assumes.
Workload workload_for(const Planned& planned, const Hardware& hardware, bool say) {
  const auto& [config, data, built, start] = planned.rehearsal;
  Workload workload{.has_pairs = compares_pairs(config.objective)};
  if (say && workload.has_pairs && !built.model->facts().can_share_prompts)
    fmt::print("{}.\n", kPromptsAreNotShared);
  if (!data.train) {
    // At worst, both sides of a pair are that long and share next to nothing.
    workload.longest_example = assumed_length(planned, say) * (workload.has_pairs ? 2 : 1);
    const auto [most, in_tokens, repeats] = batch_size(config);
    const int64_t share = kernels::divide_up(most, hardware.ranks);
    workload.rank_tokens =
        in_tokens ? std::max(share, workload.longest_example) : share * workload.longest_example;
    return workload;
  }
  const TokenStore train(*data.train);
  const std::optional<TokenStore> eval(data.eval);
  std::vector<const TokenStore*> stores = {&train};
  if (eval) stores.push_back(&*eval);
  workload = training_workload(hardware, config, *built.model, stores);
  if (say) {
    fmt::print("The longest example is {}, with {} tokens.\n", printable_line(longest_origin(stores)),
               workload.longest_example);
  }
  return workload;
}

void print_cost(const UpdateCost& cost, const Hardware& hardware) {
  if (hardware.ranks > 1) fmt::print("\nTraffic per rank and update:\n");
  for (const auto& [kind, traffic] :
       {std::pair{"gathered", cost.gathered}, {"all-reduced", cost.reduced}, {"all-to-all", cost.exchanged}})
    print_bytes(kind, traffic.bytes);
  const Speeds& speeds = hardware.speeds.value();
  fmt::print("\nTime of an update, an estimate for {:g} TFLOP/s on each rank", speeds.flops / kTera);
  if (hardware.ranks == 1) {
    fmt::print(": {:.3g} s.\n", cost.compute_seconds);
    return;
  }
  fmt::print(", {:g} GB/s within a node and {:g} GB/s between nodes:\n", speeds.link / kGiga,
             speeds.network / kGiga);
  fmt::print(
      "  {:.3g} s of compute and {:.3g} s of traffic: from {:.3g} s if they overlap where they can, to "
      "{:.3g} s if not.\n",
      cost.compute_seconds, cost.wire_seconds(), cost.least_seconds(), cost.most_seconds());
}

// `has_data` is whether the workload is that of the data itself.
void print_plan(const Cohort& cohort, bool has_data) {
  const auto& [members, shared_model, config, hardware, workload] = cohort;
  const Model& model = *shared_model;
  const MemoryModel memory(model, config, hardware, workload);
  const MemoryPlan plan = memory.choose();
  const MemoryEstimate bytes = memory.estimate(plan);

  const auto [most, in_tokens, repeats] = batch_size(config);
  const std::string examples = in_tokens
                                   ? fmt::format("up to {} tokens, in examples", workload.rank_tokens)
                                   : fmt::format("{} example(s)", kernels::divide_up(most, hardware.ranks));
  fmt::print(
      "An estimate for {} {} rank(s) computing in {}, each with {} of {}{} tokens per update.\n{}.\n\nPer "
      "rank:\n",
      hardware.ranks, hardware.device == at::kCUDA ? "GPU" : "CPU", compute_name(hardware.compute), examples,
      has_data ? "up to " : "", workload.longest_example, describe(plan));
  print_bytes("base", bytes.base);
  print_bytes("gather buffers", bytes.gather_buffers);
  print_bytes("adapter", bytes.adapter);
  print_bytes("gradients", bytes.gradients);
  print_bytes("moments", bytes.moments);
  print_bytes("activations", bytes.activations);
  print_bytes("scratch", bytes.scratch);
  print_bytes("program", bytes.program);
  print_bytes("total", bytes.total());
  print_bytes("usable", hardware.usable_bytes());
  if (plan.expert_size > 1) {
    fmt::print(
        "That is the worst case of any routing: a rank takes up to {} times an even share of the tokens at "
        "once, "
        "and more in waves.\n",
        ExpertGroup::kHeadroom);
  }
  print_cost(memory.cost(plan), hardware);

  if (memory.fits(plan)) {
    fmt::print("\nIt fits.\n");
  } else {
    fmt::print("\nIt does not fit. Try {}.\n", fmt::join(memory.advice(plan), "; "));
    if (const auto remedy = length_remedy(model, config, hardware, workload))
      fmt::print("Shorter examples fit: {}.\n", *remedy);
  }
  if (!in_tokens && most < hardware.ranks)
    fmt::print("Only {} ranks get an example: raise train.global_batch_size.\n", most);
}

}  // namespace

int plan_command(dist::Job& job, const Arguments& arguments) {
  const Config whole = load_config(arguments.target, arguments.overrides);
  const bool is_sweep = !whole.members.empty();
  std::deque<Planned> runs;
  std::vector<Candidate> candidates;
  for (const Config& given : runs_of(whole)) {
    as_member(is_sweep ? member_name(given) : "", [&] {
      const RunFolder folder = read_run_folder(job, given.output);
      ChosenAdapter start = choose_training_start(job, given, folder);
      // When an existing run is planned for other hardware, ignore the precision.compute that it recorded.
      const bool is_elsewhere = start.checkpoint && describes_hardware(arguments);
      const Hardware hardware = hardware_for(job, is_elsewhere ? given : start.config, arguments);
      if (is_elsewhere) start.config.precision.compute = ComputeChoice::automatic;
      fit_expert_size(start.config, hardware.ranks, given.set_at.contains("parallel.expert_size"));
      const Planned& run = runs.emplace_back(rehearse(job, start, folder));
      const Workload workload = workload_for(run, hardware, /*say=*/job.rank() == 0 && runs.size() == 1);
      candidates.push_back({run.rehearsal.config, run.base, run.rehearsal.built, hardware, workload});
    });
  }
  if (job.rank() != 0) return kExitFinished;
  for (const Cohort& cohort : form_cohorts(candidates)) {
    if (is_sweep) {
      fmt::print("\n{} of the sweep's {} members train together. The figures are for an update of each:\n",
                 cohort.members.size(), runs.size());
      for (const size_t member : cohort.members) fmt::print("  {}\n", member_name(whole.members[member]));
    }
    print_plan(cohort, runs[cohort.members.front()].rehearsal.data.train.has_value());
    if (cohort.members.size() == 1 && cohort.config.adapter.type == AdapterType::full)
      print_limits_of_full(candidates[cohort.members.front()]);
  }
  return kExitFinished;
}

}  // namespace upcast
