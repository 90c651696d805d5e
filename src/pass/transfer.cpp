#include "src/pass/transfer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

namespace upcast {

at::Tensor to_device(at::Device device, const at::Tensor& host) {
  return (device.is_cuda() ? host.pin_memory() : host).to(device, host.scalar_type(), /*non_blocking=*/true);
}

at::Tensor to_device(at::Device device, std::span<const int64_t> values) {
  return to_device(device, at::tensor(at::IntArrayRef(values.data(), values.size())));
}

at::Tensor to_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(tensor.is_cuda()))
      .copy_(tensor, /*non_blocking=*/true);
}

}  // namespace upcast
