// What products compute in, what the frozen base is stored in, and the names of both.
#pragma once

#include <string>
#include <string_view>

#include "kernels/product.h"
#include "kernels/reference/grid.h"
#include "src/config/config.h"

namespace upcast {

// Resolves precision.compute for one device; `capability` is a GPU's (75, 80, 90, ...). Throws InputError if
// the GPU has no tensor cores for the type. `auto` depends on the hardware, so ranks must compare answers.
kernels::Compute choose_compute(Compute requested, at::DeviceType device, int capability);

// The value of precision.compute that asks for it.
Compute compute_setting(kernels::Compute compute);

constexpr bool needs_loss_scaling(kernels::Compute compute) {
  return compute == kernels::Compute::fp16;
}

// As the config spells them: "bf16", "fp8_e4m3".
std::string_view compute_name(kernels::Compute compute);
std::string_view precision_name(at::ScalarType dtype);

constexpr bool is_fp8(at::ScalarType dtype) {
  return dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

// How a weight's values are encoded. The fields mean what they do in kernels::Matrix.
struct WeightFormat {
  kernels::Encoding encoding = kernels::Encoding::plain;
  at::ScalarType dtype = at::kFloat;  // of the data: uint8 for NF4
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  bool nested = false;  // NF4 with double quantisation

  // What a value of model.storage other than `auto` stands for: fp8 has blocks of 128 x 128, and NF4 blocks
  // of 64 with double quantisation.
  static WeightFormat of(Storage storage);
  static WeightFormat of(const kernels::Matrix& matrix);

  operator kernels::Format() const { return {encoding, dtype, block_rows, block_cols}; }

  bool quantised() const { return encoding != kernels::Encoding::plain || is_fp8(dtype); }
  std::string_view name() const;  // as a value of model.storage
  bool operator==(const WeightFormat&) const = default;
};

enum class WeightRole {
  projection,  // the only role that is quantised while loading
  other,       // embeddings, heads, routers, norms and biases: always fp32, bf16 or fp16 in memory
};

// The format in memory of a weight that is `on_disk`.
WeightFormat choose_format(Storage storage, WeightRole role, const WeightFormat& on_disk);

// Whether `to` holds every value of `from` exactly.
bool is_lossless(const WeightFormat& from, const WeightFormat& to);

}  // namespace upcast
