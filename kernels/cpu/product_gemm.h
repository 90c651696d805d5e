// The CPU's cache-blocked GEMM. Packing dequantises the operands one block at a time, so no widened copy of a
// weight exists. Each element of the result has the same bits whatever the number of threads or of rows.
#pragma once

#include <span>

#include "kernels/cpu/simd.h"

namespace upcast::kernels::cpu {

// One operand of a GEMM. A line is a vector along k (the depth): a row of a, or a column of b.
struct Operand {
  Stored values;
  bool lines_are_rows = true;  // of `values`
  at::ScalarType rounding = at::kFloat;
  const float* line_scales = nullptr;  // powers of two that scale each line while it is rounded; 1 if absent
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
