#include "src/train/platform.h"

#include <fmt/ranges.h>

#include <numeric>

#include "kernels/ranges.h"
#include "src/engine/precision.h"
#include "src/support/error.h"

namespace upcast {
namespace {

dist::DeviceRequest request_of(DeviceChoice choice) {
  if (choice == DeviceChoice::automatic) return dist::DeviceRequest::automatic;
  return choice == DeviceChoice::cpu ? dist::DeviceRequest::cpu : dist::DeviceRequest::cuda;
}

template <class Combine>
int64_t over_ranks(dist::Job& job, int64_t mine, Combine combine) {
  for (const std::string& other : job.all_gather(std::to_string(mine)))
    mine = combine(mine, std::stoll(other));
  return mine;
}

// Where the hardware differs between ranks, `auto` is the type that all of it can do.
kernels::Compute agreed_compute(dist::Job& job, const Config& config, const dist::DeviceInfo& info) {
  const auto mine = choose_compute(config.precision.compute, info.device.type(), info.capability);
  const auto has_no_bf16 = [](int64_t first, int64_t second) {
    return first == static_cast<int64_t>(kernels::Compute::bf16) ? second : first;
  };
  return static_cast<kernels::Compute>(over_ranks(job, static_cast<int64_t>(mine), has_no_bf16));
}

// `check` returns what disagrees.
void compare_with_reference(const Platform& platform,
                            const std::function<std::vector<std::string>()>& check) {
  if (platform.device().is_cpu() || platform.kernels == &kernels::reference_kernels()) return;
  platform.job.set_activity(kernels::kCheckRange);
  const kernels::Range range(kernels::kCheckRange);
  const std::vector<std::string> wrong = check();
  if (wrong.empty()) return;
  throw SystemError(
      "on this {}, some kernels disagree with their reference:\n  {}\nTrain with "
      "parallel.kernels=reference, which is slower, and please report this",
      platform.info.name, fmt::join(wrong, "\n  "));
}

std::set<kernels::AttentionKind> attention_kinds(const ModelSpec& model) {
  std::set<kernels::AttentionKind> kinds;
  for (const StackSpec* stack : model.stacks()) {
    for (const BlockSpec& block : stack->blocks) {
      for (const SublayerSpec& sublayer : block.sublayers) {
        const auto* layer = std::get_if<AttentionLayerSpec>(&sublayer.branch);
        if (layer == nullptr) continue;
        kinds.insert({.heads = model.heads,
                      .kv_heads = model.kv_heads,
                      .head_dim = model.head_dim,
                      .causal = layer->causal,
                      .cross = layer->cross,
                      .window = layer->window > 0,
                      .softcap = layer->softcap > 0,
                      .bias = !layer->cross && !stack->relative_bias.empty()});
      }
    }
  }
  return kinds;
}

}  // namespace

Platform::Platform(dist::Job& job, const Config& config)
    : job(job), info(dist::open_device(job, request_of(config.parallel.device))) {
  info.memory_bytes = over_ranks(job, info.memory_bytes, [](int64_t a, int64_t b) { return std::min(a, b); });
  node_size = static_cast<int>(over_ranks(job, job.local_size(), std::gcd<int64_t, int64_t>));
  compute = agreed_compute(job, config, info);

  const bool tuned = config.parallel.kernels == KernelChoice::tuned;
  kernels = tuned ? &kernels::tuned_kernels(device()) : &kernels::reference_kernels();
  context.on_refusal = [&job](const std::string& message) {
    // Each rank decides for its own GPU, so this is not left to rank 0.
    fmt::print(stderr, "warning: rank {} on {}: {}\n", job.rank(), job.host(), message);
  };
  compare_with_reference(*this, [&] { return kernels::check_kernels(*kernels, context, device(), compute); });
  world = dist::make_world(job, device());
}

void Platform::check_attention(const ModelSpec& model) const {
  compare_with_reference(*this, [&] {
    return kernels::check_attention(*kernels, context, device(), compute, attention_kinds(model));
  });
}

}  // namespace upcast
