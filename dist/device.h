// The device that a rank computes on.
#pragma once

#include <c10/core/Device.h>

#include <string>

#include "dist/job.h"

namespace upcast::dist {

enum class DeviceRequest { automatic, cpu, cuda };

struct DeviceInfo {
  at::Device device = at::kCPU;
  std::string name;
  int capability = 0;        // 75, 80, 90, ...; 0 on a CPU
  int64_t memory_bytes = 0;  // what this rank may use: the GPU's free memory, or its share of the host's
  int threads = 1;
};

// Collective. Makes the local rank's GPU current, and sets the number of threads from the affinity mask.
// Ranks share a GPU only with UPCAST_SHARE_GPU=1, which is slow and meant for checks. Throws InputError if
// the request cannot be met: a GPU that is present but unusable, or more ranks than GPUs.
DeviceInfo open_device(Job& job, DeviceRequest request);

// The versions of LibTorch, MPI and, in a CUDA build, the CUDA runtime, the driver and NCCL, on one line.
std::string library_versions();

// The most this process has held at once: the GPU allocator's peak, or the peak resident set on a CPU.
int64_t peak_memory_bytes(at::Device device);

}  // namespace upcast::dist
