#include "kernels/reference/grid.h"

#include <vector>

#include "kernels/codebooks.h"

namespace upcast::kernels {
namespace {

template <class Float>
const float* all_values() {
  static const std::vector<float> values = [] {
    std::vector<float> decoded(size_t{1} << (8 * sizeof(Float)));
    for (size_t code = 0; code < decoded.size(); ++code) decoded[code] = Float(code, Float::from_bits());
    return decoded;
  }();
  return values.data();
}

struct FloatType {
  const float* values;
  int mantissa_bits;
  int exponent_bias;
  Grid::Code largest_code;
};

FloatType float_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16:
      return {all_values<at::BFloat16>(), 7, 127, 0x7F7F};
    case at::kHalf:
      return {all_values<at::Half>(), 10, 15, 0x7BFF};
    case at::kFloat8_e4m3fn:
      return {all_values<at::Float8_e4m3fn>(), 3, 7, 0x7E};
    case at::kFloat8_e5m2:
      return {all_values<at::Float8_e5m2>(), 2, 15, 0x7B};
    default:
      throw std::logic_error("no grid for this dtype");
  }
}

}  // namespace

Grid::Grid(const Format& format) : values_(nf4_codebook().data()) {
  if (format.encoding == Encoding::int4) values_ = kInt4Codebook.data();
  if (format.encoding == Encoding::nf4 || format.encoding == Encoding::int4) return;
  const bool e2m1 = is_grouped(format.encoding);
  const FloatType type = e2m1 ? FloatType{kE2m1Codebook.data(), 1, 1, 7} : float_type(format.dtype);
  values_ = type.values;
  largest_code_ = type.largest_code;
  sign_bit_ = e2m1 ? 8 : at::elementSize(format.dtype) == 1 ? 0x80 : 0x8000;
  dropped_bits_ = 23 - type.mantissa_bits;
  exponent_shift_ = static_cast<uint32_t>(127 - type.exponent_bias) << 23;
  smallest_normal_ = std::ldexp(1.0F, 1 - type.exponent_bias);
  subnormals_per_one_ = std::ldexp(1.0, type.mantissa_bits + type.exponent_bias - 1);
}

Blocks::Blocks(const Format& format, int64_t rows, int64_t cols)
    : rows_(rows), cols_(cols), block_rows_(format.block_rows), block_cols_(format.block_cols) {
  if (format.encoding == Encoding::scaled || is_grouped(format.encoding)) return;
  rows_ = block_rows_ = 1;
  cols_ = rows * cols;
  if (format.encoding == Encoding::plain) block_cols_ = std::max<int64_t>(cols_, 1);
}

}  // namespace upcast::kernels
