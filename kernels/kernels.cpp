#include "kernels/kernels.h"

namespace upcast::kernels {

const Kernels& tuned_kernels(at::Device device) {
#if UPCAST_HAS_CUDA
  if (device.is_cuda()) return cuda_kernels();
#endif
  return device.is_cpu() ? cpu_kernels() : reference_kernels();
}

}  // namespace upcast::kernels
