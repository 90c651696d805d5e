// Quantisation grids and blocks: the values that a format's codes stand for, and which elements
// share a scale.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/arithmetic.h"
#include "kernels/matrix.h"

namespace upcast::kernels {

// The fields mean what they do in Matrix, and `dtype` is that of its data.
struct Format {
  Encoding encoding = Encoding::plain;
  at::ScalarType dtype = at::kFloat;
  int64_t block_rows = 0;
  int64_t block_cols = 0;
};

// The values of bf16, fp16, an fp8 type or a 4-bit one, before scaling. Rounding saturates.
class Grid {
 public:
  using Code = uint16_t;
  struct Neighbours {
    Code below;
    Code above;
  };

  explicit Grid(const Format& format);

  float value(Code code) const { return values_[code]; }
  float largest() const { return values_[largest_code_]; }

  // value(below) <= x <= value(above), for an x in range. One that is not finite gives NaN twice, except in
  // 4 bits, where only the block's scale can say so.
  Neighbours around(float x) const {
    if (sign_bit_ == 0) {
      Code below = 0;
      for (Code step = 8; step > 0; step /= 2) below += values_[below + step] <= x ? step : 0;
      return {below, next(below)};
    }
    if (!std::isfinite(x)) return {static_cast<Code>(sign_bit_ - 1), static_cast<Code>(sign_bit_ - 1)};
    const float size = std::min(std::abs(x), largest());
    const auto inner = static_cast<Code>(
        size < smallest_normal_ ? static_cast<uint32_t>(size * subnormals_per_one_)
                                : (std::bit_cast<uint32_t>(size) - exponent_shift_) >> dropped_bits_);
    if (!std::signbit(x)) return {inner, next(inner)};
    return {static_cast<Code>(next(inner) | sign_bit_), static_cast<Code>(inner | sign_bit_)};
  }

  // A tie goes to the even code, as in a cast; in NF4 and int4 it goes down, as in bitsandbytes.
  Code nearest(float x) const {
    const auto [below, above] = around(x);
    const float middle = value(below) / 2 + value(above) / 2;
    return x > middle || (x == middle && sign_bit_ != 0 && above % 2 == 0) ? above : below;
  }

 private:
  Code next(Code code) const { return code == largest_code_ ? code : code + 1; }

  const float* values_;
  Code largest_code_ = 15;
  Code sign_bit_ = 0;  // NF4 and int4 have none
  int dropped_bits_ = 0;
  uint32_t exponent_shift_ = 0;
  float smallest_normal_ = 0;
  double subnormals_per_one_ = 0;
};

// The blocks of a matrix, each with one scale. A plain matrix is one block.
class Blocks {
 public:
  Blocks(const Format& format, int64_t rows, int64_t cols);

  int64_t down() const { return divide_up(rows_, block_rows_); }
  int64_t across() const { return divide_up(cols_, block_cols_); }
  int64_t count() const { return down() * across(); }

  // Both call visit(block, begin, end) for each run of consecutive values that share a scale, in order.
  template <class Visit>
  void for_runs_between(int64_t begin, int64_t end, const Visit& visit) const {
    while (begin < end) {
      const int64_t col = begin % cols_;
      const int64_t stop = std::min({end, begin + block_cols_ - col % block_cols_, begin + cols_ - col});
      visit(begin / cols_ / block_rows_ * across() + col / block_cols_, begin, stop);
      begin = stop;
    }
  }
  template <class Visit>
  void for_runs_of(int64_t block, const Visit& visit) const {
    const int64_t top = block / across() * block_rows_;
    const int64_t left = block % across() * block_cols_;
    for (int64_t row = top; row < std::min(rows_, top + block_rows_); ++row) {
      visit(block, row * cols_ + left, row * cols_ + std::min(cols_, left + block_cols_));
    }
  }

 private:
  int64_t rows_;  // NF4 and plain matrices are flattened into one row
  int64_t cols_;
  int64_t block_rows_;
  int64_t block_cols_;
};

}  // namespace upcast::kernels
