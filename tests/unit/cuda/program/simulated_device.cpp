// Linked with the objects of the upcast program, this makes it train through cuda_kernels() on the simulator.
// The CUDA operations are stricter about layouts than the CPU's, so only whole runs show that the engine
// meets them. UPCAST_SIMULATED_CAPABILITY chooses the GPU's generation, such as 80, and
// UPCAST_SIMULATED_FAULT names a stand-in that gives wrong results.
#include <cstdio>

#include "dist/choose_device.h"
#include "dist/host.h"
#include "kernels/kernels.h"
#include "tests/unit/cuda/simulator/pretend_gpu.h"
#include "tests/unit/device/host_backed_device.h"

namespace upcast {
namespace {

const bool kInstalled = [] {
  simt::PretendGpu& gpu = simt::pretend_gpu();
  gpu.device = host_backed::kDevice;
  if (const char* capability = std::getenv("UPCAST_SIMULATED_CAPABILITY"))
    gpu.capability = std::stoi(capability);
  if (const char* call = std::getenv("UPCAST_SIMULATED_FAULT")) gpu.wrong_call = call;
  return true;
}();

}  // namespace

dist::DeviceInfo dist::choose_device(Job& /*job*/, DeviceRequest /*request*/) {
  return {.device = host_backed::kDevice, .name = Host().cpu_name(), .memory_bytes = int64_t{80} << 30};
}

const kernels::Kernels& kernels::tuned_kernels(at::Device /*device*/) {
  std::fputs("The CUDA kernels run on a simulator.\n", stderr);
  return cuda_kernels();
}

}  // namespace upcast
