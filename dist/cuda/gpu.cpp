#include "dist/cuda/gpu.h"

#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <nccl.h>

#include <cstdlib>

#include "dist/mpi_calls.h"
#include "src/support/error.h"

namespace upcast::dist {
namespace {

constexpr int kOldestCapability = 75;

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
  return properties;
}

std::string cuda_version(cudaError_t (*query)(int*)) {
  int version = 0;
  if (query(&version) != cudaSuccess || version == 0) return "none";
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

GpuCount count_gpus() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess) return {count};
  std::string problem = cudaGetErrorString(result);
  if (result == cudaErrorInsufficientDriver) {
    problem = fmt::format("this build needs a driver for CUDA {} and found {}; see launch/setup --cuda",
                          CUDART_VERSION / 1000, cuda_version(cudaDriverGetVersion));
  }
  return {0, problem};
}

std::string gpu_identity(int index) {
  const cudaDeviceProp properties = properties_of(index);
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

DeviceInfo open_gpu(int index) {
  const cudaDeviceProp properties = properties_of(index);
  DeviceInfo info{.device = at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(index)),
                  .name = properties.name,
                  .capability = properties.major * 10 + properties.minor};
  const auto unusable = [&](std::string_view reason) {
    return InputError("GPU {} ({}) cannot be used: {}. To train without it, set parallel.device=cpu.", index,
                      info.name, reason);
  };
  if (info.capability < kOldestCapability) {
    throw unusable(fmt::format("its compute capability is {}.{}, and 7.5 is the least", properties.major,
                               properties.minor));
  }
  // Containers often set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which would round the reference kernels' products.
  at::globalContext().setAllowTF32CuBLAS(false);
  try {
    c10::cuda::set_device(info.device.index());
    // This also starts LibTorch's allocator, which gpu_peak_bytes asks.
    at::ones({1}, at::TensorOptions(at::kFloat).device(info.device)).cpu();
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    info.memory_bytes = static_cast<int64_t>(free);
  } catch (const c10::Error& error) {
    throw unusable(error.msg().substr(0, error.msg().find('\n')));
  }
  return info;
}

void prepare_nccl_for_shared_gpu(const Job& job) {
  // NCCL refuses a GPU that appears twice under one host id. With an id each, ranks talk through sockets.
  const std::lock_guard no_getenv_in_mpi(mpi_mutex());
  setenv("NCCL_HOSTID", fmt::format("{}-rank-{}", job.host(), job.rank()).c_str(), 1);
  setenv("NCCL_NET", "Socket", 0);
  setenv("NCCL_P2P_DISABLE", "1", 0);
  setenv("NCCL_SHM_DISABLE", "1", 0);
  setenv("NCCL_NVLS_ENABLE", "0", 0);
  setenv("NCCL_MNNVL_ENABLE", "0", 0);
  if (job.local_size() == job.size()) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

int64_t gpu_peak_bytes(at::Device device) {
  const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
  return stats.allocated_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)].peak;
}

std::string gpu_library_versions() {
  int nccl = 0;
  ncclGetVersion(&nccl);
  return fmt::format("CUDA {}.{}, driver {}, NCCL {}.{}.{}", CUDART_VERSION / 1000,
                     CUDART_VERSION % 1000 / 10, cuda_version(cudaDriverGetVersion), nccl / 10000,
                     nccl / 100 % 100, nccl % 100);
}

}  // namespace upcast::dist
