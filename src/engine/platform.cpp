#include "src/engine/platform.h"

#include <fmt/ranges.h>
#include <malloc.h>

#include <numeric>

#include "kernels/ranges.h"
#include "src/engine/precision.h"
#include "src/support/error.h"
#include "src/support/warnings.h"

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
    keep_warning("", message);
  };
  compare_with_reference(*this, [&] { return kernels::check_kernels(*kernels, context, device(), compute); });
  world = dist::make_world(job, device());
}

void Platform::keep_freed_memory() const {
  if (!device().is_cpu()) return;
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

void Platform::check_generation(const kernels::MixerKinds& kinds) const {
  struct Generation {
    bool is_checked = false;
  };
  if (std::exchange(context.state<Generation>().is_checked, true)) return;
  compare_with_reference(
      *this, [&] { return kernels::check_generation(*kernels, context, device(), compute, kinds); });
}

void Platform::check_mixers(const kernels::MixerKinds& kinds) const {
  compare_with_reference(*this,
                         [&] { return kernels::check_mixers(*kernels, context, device(), compute, kinds); });
}

}  // namespace upcast
