// Copies between host and device that the host does not wait for. On a GPU they go through pinned memory, and
// are queued on the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace upcast {

at::Tensor to_device(at::Device device, const at::Tensor& host);
at::Tensor to_device(at::Device device, std::span<const int64_t> values);

// The host may read the result only after it has waited for the device.
at::Tensor to_host(const at::Tensor& tensor);

}  // namespace upcast
