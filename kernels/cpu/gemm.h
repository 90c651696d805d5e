// The blocked matrix product. Operands are decoded a cache-sized block at a time, so a widened copy of a
// weight never exists, and every element of the result has the same bits whatever the number of threads or of
// rows.
#pragma once

#include <span>

#include "kernels/cpu/simd.h"

namespace upcast::kernels::cpu {

// One side of a product, seen as lines along the depth: the rows of a, or the columns of b.
struct Operand {
  Stored values;
  bool lines_are_rows = true;  // of `values`
  at::ScalarType rounding = at::kFloat;
  const float* line_scales = nullptr;  // powers of two to round under; 1 if absent
};

struct Term {
  Operand a;
  Operand b;
  int64_t depth = 0;
};

// out = alpha * (the sum of the terms' products), added to `out` or not.
struct Product {
  Rows out;
  int64_t rows = 0;
  int64_t cols = 0;
  std::span<const Term> terms;
  bool bf16_operands = false;  // every operand is a bf16 number once rounded
  float alpha = 1;
  bool accumulate = false;
};

void multiply(const Product& product);

}  // namespace upcast::kernels::cpu
