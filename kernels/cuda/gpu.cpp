#include "kernels/cuda/gpu.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <nvtx3/nvToolsExt.h>

#include "kernels/cuda/launch.h"
#include "kernels/ranges.h"

namespace upcast::kernels {

void push_range(const char* name) {
  nvtxRangePushA(name);
}

void pop_range() {
  nvtxRangePop();
}

namespace cuda {

c10::Device current_device() {
  return {c10::kCUDA, c10::cuda::current_device()};
}

int capability() {
  const int device = current_device().index();  // NOLINT(bugprone-signed-char-misuse): a number
  int major = 0;
  int minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}

CUstream_st* current_stream() {
  return c10::cuda::getCurrentCUDAStream().stream();
}

}  // namespace cuda
}  // namespace upcast::kernels
