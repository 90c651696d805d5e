// How a frozen weight's values are encoded, and which encoding a run holds it in.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/reference/grid.h"
#include "src/config/config.h"

namespace upcast {

class Codec;
class ScaledCodec;

constexpr bool is_fp8(at::ScalarType dtype) {
  return dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

// As Upcast's config spells it: "bf16", "fp8_e4m3".
std::string_view precision_name(at::ScalarType dtype);
// As config.json spells it: "bfloat16".
std::string_view torch_dtype_name(at::ScalarType dtype);

// The fields mean what they do in kernels::Matrix. Only codecs and kernels read any but `dtype`.
struct WeightFormat {
  kernels::Encoding encoding = kernels::Encoding::plain;
  at::ScalarType dtype = at::kFloat;  // of the data: uint8 for 4-bit codes
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  bool nested = false;                      // the scales have scales of their own
  at::ScalarType scale_dtype = at::kFloat;  // where the encoding leaves it open

  // The format of that name() with its usual blocks. Every Storage but `auto` names one.
  static WeightFormat named(std::string_view name);
  static WeightFormat of(Storage storage) { return named(choice_name(storage)); }
  static WeightFormat of(const kernels::Matrix& matrix);

  operator kernels::Format() const { return {encoding, dtype, block_rows, block_cols}; }

  const Codec& codec() const;
  const ScaledCodec& scaled_codec() const;  // the same codec, if has_scales()

  // A weight with scales is read, rounded and written a whole matrix at a time. One without is a tensor of
  // `dtype`, and may be cut anywhere.
  bool has_scales() const { return encoding != kernels::Encoding::plain; }
  bool quantised() const { return has_scales() || is_fp8(dtype); }
  // Whether this format holds the transpose of a layer's weight. `transposed`: the layer's is [in, out].
  bool flips(bool transposed) const;
  // The layer's `shape`, with its last two sizes swapped if the format flips it.
  std::vector<int64_t> stored_shape(std::vector<int64_t> shape, bool transposed) const;

  std::string_view name() const;  // in reports, and in the manifest of a saved base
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
