#include "src/engine/offload.h"

#include <ATen/ops/empty.h>

namespace upcast {

// Inputs remain only if the round was cut short. Their memory must not be reused while a copy is in flight.
OffloadedInputs::~OffloadedInputs() {
  try {
    for (const auto& [key, input] : inputs_) stream_.await(input.copied);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the error that ended the round says more
  }
}

void OffloadedInputs::put(size_t stage, size_t lane, const at::Tensor& input) {
  at::Tensor on_host = stream_.host_tensor(input.sizes(), input.scalar_type());
  c10::Event copied = stream_.copy(on_host, input, stream_.mark());
  inputs_.emplace(Key(stage, lane), Input{std::move(on_host), input, std::move(copied)});

  // Free the previous input's device memory: its copy has had one block's compute to finish in. The last
  // input of the forward stays on the device, so backward need not fetch it.
  const std::optional<Key> before = std::exchange(leaving_, Key(stage, lane));
  if (!before) return;
  Input& left = inputs_.at(*before);
  stream_.await(left.copied);
  left.on_device.reset();
}

at::Tensor OffloadedInputs::take(size_t stage, size_t lane) {
  Input& input = inputs_.at({stage, lane});
  fetch(input);
  stream_.await(input.copied);
  at::Tensor result = std::move(input.on_device);
  // The pinned allocator does not reuse freed memory until the copies that use it have ended.
  inputs_.erase({stage, lane});
  leaving_.reset();
  if (!inputs_.empty()) fetch(inputs_.begin()->second);
  return result;
}

// Starts the copy back to the device. It is on the same stream as the copy to the host, and so runs after it.
void OffloadedInputs::fetch(Input& input) const {
  if (input.on_device.defined()) return;
  input.on_device =
      at::empty(input.on_host.sizes(), at::TensorOptions(stream_.device()).dtype(input.on_host.dtype()));
  input.copied = stream_.copy(input.on_device, input.on_host, stream_.mark());
}

}  // namespace upcast
