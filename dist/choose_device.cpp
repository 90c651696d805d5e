#include "dist/choose_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "dist/cuda/gpu.h"
#include "dist/host.h"
#include "src/support/error.h"

namespace upcast::dist {
namespace {

// The number of GPUs that this rank may choose from: 0 means the CPU.
int usable_gpus(DeviceRequest request) {
  if (request == DeviceRequest::cpu) return 0;
  GpuCount gpus{0, "this build has no CUDA; run launch/setup --cuda 12 or --cuda 13"};
  if constexpr (UPCAST_HAS_CUDA) gpus = count_gpus();
  if (gpus.count > 0) return gpus.count;
  if (request == DeviceRequest::cuda) {
    throw InputError("parallel.device is cuda, but no GPU can be used: {}.", gpus.problem);
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool hidden = visible != nullptr && (*visible == '\0' || *visible == '-');
  if (hidden || !Host().has_gpu()) return 0;
  throw InputError(
      "This host has a GPU that cannot be used: {}. To train without it, set parallel.device=cpu.",
      gpus.problem);
}

#if UPCAST_HAS_CUDA
// Collective. A scheduler may show every rank all the GPUs of a host, or only its own.
DeviceInfo claim_gpu(Job& job, int count) {
  const int index = job.local_rank() % count;
  const std::string identity = gpu_identity(index);
  std::vector<std::string> claims = job.all_gather_on_host(identity);
  const auto sharers = std::ranges::count(claims, identity);
  std::ranges::sort(claims);
  claims.erase(std::unique(claims.begin(), claims.end()), claims.end());
  if (std::ssize(claims) < job.local_size()) {
    if (!environment_flag("UPCAST_SHARE_GPU")) {
      throw InputError(
          "{} ranks were started on {}, where they see {} GPU(s). Start one rank per GPU, or set "
          "parallel.device=cpu.",
          job.local_size(), job.host(), claims.size());
    }
    prepare_nccl_for_shared_gpu(job);
  }
  if (job.rank() == 0) fmt::print(stderr, "{}", hidden_gpus_hint(count, static_cast<int>(claims.size())));
  DeviceInfo info = open_gpu(index);
  info.memory_bytes /= sharers;
  return info;
}
#endif

}  // namespace

DeviceInfo choose_device(Job& job, DeviceRequest request) {
  const int gpus = usable_gpus(request);
  const std::vector<std::string> places = job.all_gather(gpus > 0 ? "" : job.host());
  const auto without = std::ranges::find_if(places, [](const std::string& host) { return !host.empty(); });
  if (without != places.end() && std::ranges::count(places, "") > 0) {
    throw InputError(
        "Rank {} on {} has no GPU, but other ranks do. Leave that host out, or set parallel.device=cpu.",
        without - places.begin(), *without);
  }

#if UPCAST_HAS_CUDA
  if (gpus > 0) return claim_gpu(job, gpus);
#endif
  return {.name = Host().cpu_name(), .memory_bytes = Host().memory_bytes() / job.local_size()};
}

std::string hidden_gpus_hint(int visible, int claimed) {
  if (visible >= claimed) return "";
  return fmt::format(
      "hint: this host's ranks use {} GPUs, but each sees only {}. If Slurm hides the others, NCCL may fail "
      "with \"invalid device ordinal\". Then pass --gpu-bind=none to srun.\n",
      claimed, visible);
}

}  // namespace upcast::dist
