#include "src/engine/precision.h"

#include "kernels/kernels.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr int kAmpere = 80;
constexpr int kAda = 89;

void require_capability(ComputeChoice requested, at::DeviceType device, int capability, int needed) {
  if (device != at::kCUDA || capability >= needed) return;
  throw InputError(
      "precision.compute: {} needs a GPU of compute capability {}.{} or later, and this one has {}.{}. Use "
      "precision.compute={}; the base can stay in the format it is stored in.",
      choice_name(requested), needed / 10, needed % 10, capability / 10, capability % 10,
      capability >= kAmpere ? "bf16" : "fp16");
}

}  // namespace

kernels::Compute choose_compute(ComputeChoice requested, at::DeviceType device, int capability) {
  switch (requested) {
    case ComputeChoice::fp32:
      return kernels::Compute::fp32;
    case ComputeChoice::fp16:
      return kernels::Compute::fp16;
    case ComputeChoice::bf16:
      require_capability(requested, device, capability, kAmpere);
      return kernels::Compute::bf16;
    case ComputeChoice::fp8:
      require_capability(requested, device, capability, kAda);
      return kernels::Compute::fp8;
    case ComputeChoice::automatic:
      break;
  }
  if (device != at::kCUDA)
    return kernels::cpu_has_native_bf16() ? kernels::Compute::bf16 : kernels::Compute::fp32;
  return capability >= kAmpere ? kernels::Compute::bf16 : kernels::Compute::fp16;
}

ComputeChoice compute_setting(kernels::Compute compute) {
  switch (compute) {
    case kernels::Compute::bf16:
      return ComputeChoice::bf16;
    case kernels::Compute::fp16:
      return ComputeChoice::fp16;
    case kernels::Compute::fp8:
      return ComputeChoice::fp8;
    case kernels::Compute::fp32:
      break;
  }
  return ComputeChoice::fp32;
}

std::string_view compute_name(kernels::Compute compute) {
  return choice_name(compute_setting(compute));
}

}  // namespace upcast
