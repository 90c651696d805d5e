#include "src/precision/precision.h"

#include "kernels/kernels.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr int kAmpere = 80;
constexpr int kAda = 89;

void require_capability(Compute requested, at::DeviceType device, int capability, int needed) {
  if (device != at::kCUDA || capability >= needed) return;
  throw InputError(
      "precision.compute: {} needs a GPU of compute capability {}.{} or later, and this one has {}.{}. Use "
      "precision.compute={}; the base can stay in the format it is stored in.",
      choice_name(requested), needed / 10, needed % 10, capability / 10, capability % 10,
      capability >= kAmpere ? "bf16" : "fp16");
}

}  // namespace

kernels::Compute choose_compute(Compute requested, at::DeviceType device, int capability) {
  switch (requested) {
    case Compute::fp32:
      return kernels::Compute::fp32;
    case Compute::fp16:
      return kernels::Compute::fp16;
    case Compute::bf16:
      require_capability(requested, device, capability, kAmpere);
      return kernels::Compute::bf16;
    case Compute::fp8:
      require_capability(requested, device, capability, kAda);
      return kernels::Compute::fp8;
    case Compute::automatic:
      break;
  }
  if (device != at::kCUDA)
    return kernels::cpu_has_native_bf16() ? kernels::Compute::bf16 : kernels::Compute::fp32;
  return capability >= kAmpere ? kernels::Compute::bf16 : kernels::Compute::fp16;
}

Compute compute_setting(kernels::Compute compute) {
  switch (compute) {
    case kernels::Compute::bf16:
      return Compute::bf16;
    case kernels::Compute::fp16:
      return Compute::fp16;
    case kernels::Compute::fp8:
      return Compute::fp8;
    case kernels::Compute::fp32:
      break;
  }
  return Compute::fp32;
}

std::string_view compute_name(kernels::Compute compute) {
  return choice_name(compute_setting(compute));
}

std::string_view precision_name(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return "fp32";
    case at::kBFloat16:
      return "bf16";
    case at::kHalf:
      return "fp16";
    case at::kFloat8_e4m3fn:
      return "fp8_e4m3";
    case at::kFloat8_e5m2:
      return "fp8_e5m2";
    default:
      return c10::toString(dtype);
  }
}

WeightFormat WeightFormat::of(Storage storage) {
  switch (storage) {
    case Storage::fp32:
      return {.dtype = at::kFloat};
    case Storage::bf16:
      return {.dtype = at::kBFloat16};
    case Storage::fp16:
      return {.dtype = at::kHalf};
    case Storage::fp8_e4m3:
      return {kernels::Encoding::scaled, at::kFloat8_e4m3fn, 128, 128};
    case Storage::fp8_e5m2:
      return {kernels::Encoding::scaled, at::kFloat8_e5m2, 128, 128};
    case Storage::nf4:
      return {kernels::Encoding::nf4, at::kByte, 0, 64, true};
    case Storage::automatic:
      break;
  }
  throw std::logic_error("storage auto has no format of its own");
}

WeightFormat WeightFormat::of(const kernels::Matrix& matrix) {
  return {matrix.encoding, matrix.data.scalar_type(), matrix.block_rows, matrix.block_cols,
          matrix.nested.defined()};
}

std::string_view WeightFormat::name() const {
  return encoding == kernels::Encoding::nf4 ? "nf4" : precision_name(dtype);
}

WeightFormat choose_format(Storage storage, WeightRole role, const WeightFormat& on_disk) {
  if (storage != Storage::automatic) {
    const WeightFormat asked = WeightFormat::of(storage);
    if (!asked.quantised()) return asked;
    // Quantising twice would only add error, so codes of the right type keep the scales they came with.
    if (role == WeightRole::projection) return asked.name() == on_disk.name() ? on_disk : asked;
  }
  if (role == WeightRole::projection || !on_disk.quantised()) return on_disk;
  return {.dtype = on_disk.encoding == kernels::Encoding::plain ? at::kBFloat16 : at::kFloat};
}

bool is_lossless(const WeightFormat& from, const WeightFormat& to) {
  if (from == to) return true;
  if (to.quantised()) return false;
  return to.dtype == at::kFloat || (from.encoding == kernels::Encoding::plain && is_fp8(from.dtype));
}

}  // namespace upcast
