// Linked into the program, this makes it compute on LibTorch's PrivateUse1 device, backed by host memory.
// Like a GPU, it refuses an operation that mixes devices. It counts what would make a GPU's host wait, and
// prints the count at exit.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstdio>
#include <set>

#include "dist/device.h"

namespace {

const at::Device kDevice(at::kPrivateUse1, 0);
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

int64_t host_waits = 0;
thread_local bool in_fallback = false;  // its own copies stand for no transfer

struct HostBackedAllocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
};

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, dtype.value_or(at::kFloat), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                         std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, dtype.value_or(at::kFloat));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's signature is LibTorch's
const at::Tensor& resize_empty(const at::Tensor& self, at::IntArrayRef size,
                               std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() == size) return self;
  TORCH_CHECK(self.numel() == 0, "the test device resizes only empty tensors");
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(
      empty(size, self.scalar_type(), {}, {}, {}, {}).storage());
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor seen_from_host(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
}

// The host must wait before it reads a copy from the device, and a blocking copy to it waits for earlier
// work.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (!in_fallback && (to.is_cpu() || (from.is_cpu() && from.dim() > 0 && !non_blocking))) ++host_waits;
  if (to.numel() > 0) seen_from_host(to).copy_(seen_from_host(from));
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize_empty(to, from.sizes(), {}), /*non_blocking=*/true);
}

void run_on_host(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  // The host needs their result, or its size.
  static const std::set<std::string> kWaiting = {
      "aten::_local_scalar_dense", "aten::equal",      "aten::nonzero",
      "aten::masked_select",       "aten::bincount",   "aten::_unique2",
      "aten::unique_consecutive",  "aten::unique_dim", "aten::repeat_interleave"};
  const std::string& name = operation.schema().name();
  host_waits += static_cast<int64_t>(kWaiting.count(name));

  const auto check = [&](const c10::IValue& argument) {
    if (!argument.isTensor() || !argument.toTensor().defined()) return;
    const at::Tensor& tensor = argument.toTensor();
    TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0, name, " was given tensors on two devices");
    const bool is_mask_index = name.starts_with("aten::index") && tensor.scalar_type() == at::kBool;
    if (is_mask_index) ++host_waits;
  };
  for (const c10::IValue& argument : torch::jit::last(stack, operation.schema().arguments().size())) {
    check(argument);
    if (argument.isList()) std::ranges::for_each(argument.toListRef(), check);
  }

  in_fallback = true;
  at::native::cpu_fallback(operation, stack, /*error_on_views=*/true);
  in_fallback = false;
}

struct Installation {
  Installation() {
    static Hooks hooks;
    at::SetAllocator(at::kPrivateUse1, &allocator);
    at::RegisterPrivateUse1HooksInterface(&hooks);
    upcast::dist::substitute_device(kDevice);
  }
  ~Installation() { std::fprintf(stderr, "host waits: %s\n", std::to_string(host_waits).c_str()); }
} installation;

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::NoOpDeviceGuardImpl<at::kPrivateUse1>);

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_empty);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}
