#include "dist/device.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <mpi.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "dist/choose_device.h"
#include "dist/cuda/gpu.h"
#include "dist/host.h"

namespace upcast::dist {
namespace {

// mpirun binds each of one or two ranks to a single core by default, however many the host has.
void hint_at_idle_cores(const Job& job, const CpuMask& mine, std::span<const CpuMask> masks) {
  if (job.rank() != 0 || std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr || !Host().is_one_core(mine)) return;
  CpuMask idle = cpu_mask(getppid());
  for (const CpuMask& mask : masks) {
    for (size_t cpu = 0; cpu < std::min(mask.size(), idle.size()); ++cpu) {
      if (mask[cpu] == '1') idle[cpu] = '0';
    }
  }
  if (const auto count = std::ranges::count(idle, '1'); count > 0) {
    fmt::print(stderr,
               "hint: mpirun bound each rank to one core, which leaves {} of this host's CPUs idle. "
               "To use them, pass --bind-to none.\n",
               count);
  }
}

int choose_threads(const Job& job, const CpuMask& mine, std::span<const CpuMask> masks) {
  if (const int64_t asked = environment_integer("OMP_NUM_THREADS").value_or(0); asked > 0) {
    return static_cast<int>(asked);
  }
  const double share = std::min(share_of_cpus(mine, masks), Host().cpu_quota() / job.local_size());
  return std::max(1, static_cast<int>(share + 1e-6));  // a sum of thirds falls just short of a whole
}

}  // namespace

DeviceInfo open_device(Job& job, DeviceRequest request) {
  DeviceInfo info = choose_device(job, request);
  const CpuMask mine = cpu_mask(0);
  const std::vector<CpuMask> masks = job.all_gather_on_host(mine);
  if (!info.device.is_cuda()) hint_at_idle_cores(job, mine, masks);
  info.threads = choose_threads(job, mine, masks);
  at::set_num_threads(info.threads);
  return info;
}

int64_t peak_memory_bytes([[maybe_unused]] at::Device device) {
  if constexpr (UPCAST_HAS_CUDA) {
    if (device.is_cuda()) return gpu_peak_bytes(device);
  }
  return peak_resident_bytes();
}

std::string library_versions() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view mpi = text.data();
  std::string versions =
      fmt::format("LibTorch {}, {}", TORCH_VERSION, mpi.substr(0, mpi.find_first_of(",\n")));
  if constexpr (UPCAST_HAS_CUDA) versions += ", " + gpu_library_versions();
  return versions;
}

}  // namespace upcast::dist
