// Frozen and dense products, as calls of the blocked GEMM in product_gemm.h.
#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/product_gemm.h"
#include "kernels/cpu/work.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::cpu {
namespace {

// Fake quantisation of `x` to fp16 or fp8, with one scale for each `group` values of a row. The scales are
// powers of two, so scaling back is exact and fp8 values fit bf16.
at::Tensor round_activations(const at::Tensor& x, Direction direction, Compute compute, int64_t group) {
  if (compute != Compute::fp16 && compute != Compute::fp8) return x;
  const bool fp8 = compute == Compute::fp8;
  const RowScaling scaling = fp8 ? RowScaling::fp8 : reference::fp16_scaling(direction);
  at::Tensor rounded = allocate(x.sizes(), x.options());
  const Stored from = stored(rows_of(x));
  const Rows to = rows_of(rounded);
  const int64_t width = x.size(1);
  for_each_share(x.size(0), width, [&](int64_t begin, int64_t end) {
    thread_local Scratch scratch;
    float* const values = scratch.floats(width);
    for (int64_t row = begin; row < end; ++row) {
      simd().decode(from, row, 0, width, values);
      for (int64_t first = 0; first < width; first += group) {
        const int64_t count = std::min(group, width - first);
        const float scale = row_scale(simd().largest(values + first, count), scaling);
        simd().round_scaled(values + first, count, fp8 ? at::kFloat8_e4m3fn : at::kHalf, &scale, 0);
      }
      simd().encode(values, width, from.dtype, to.at(row).data);
    }
  });
  return rounded;
}

// Raises largest[i] to the absmax of line begin + i of the term's b, for the lines up to `end`.
void scan_lines(const Term& term, int64_t begin, int64_t end, float* largest) {
  alignas(64) float values[kDecodeChunk];
  const bool by_rows = term.b.lines_are_rows;
  for (int64_t row = by_rows ? begin : 0; row < (by_rows ? end : term.depth); ++row) {
    const int64_t last = by_rows ? term.depth : end;
    for (int64_t col = by_rows ? 0 : begin; col < last; col += kDecodeChunk) {
      const int64_t count = std::min(kDecodeChunk, last - col);
      simd().decode(term.b.values, row, col, count, values);
      if (by_rows) values[0] = simd().largest(values, count);
      simd().raise_largest(values, by_rows ? 1 : count, largest + (by_rows ? row : col) - begin);
    }
  }
}

// `matrix` [lines, k] as a GEMM operand. It may be a transposed view.
Operand dense_operand(const at::Tensor& matrix) {
  const bool by_rows = matrix.stride(1) == 1 || matrix.size(1) == 1 || matrix.numel() == 0;
  return {stored(rows_of(by_rows ? matrix : matrix.t())), by_rows};
}

// One frozen product, whose `x` is already rounded.
struct Frozen {
  at::Tensor out;
  at::ScalarType rounding;  // of the weights
  bool bf16_operands;
  std::span<const ExtraDepth> extras;

  // Sets the columns from `first` on to the sum of `terms` and of the extras that cover them.
  void sum(int64_t first, int64_t cols, std::vector<Term> terms) const {
    std::vector<float> scales;
    if (rounding == at::kFloat8_e4m3fn) {
      scales.resize(cols);
      for_each_share(cols, terms.front().depth, [&](int64_t begin, int64_t end) {
        for (const Term& term : terms) scan_lines(term, begin, end, &scales[begin]);
        for (int64_t col = begin; col < end; ++col) scales[col] = row_scale(scales[col], RowScaling::fp8);
      });
      for (Term& term : terms) term.b.line_scales = scales.data();
    }
    for (const ExtraDepth& extra : extras) {
      if (first < extra.column || first >= extra.column + extra.b.size(1)) continue;
      terms.push_back({dense_operand(extra.a),
                       dense_operand(extra.b.narrow(1, first - extra.column, cols).t()), extra.a.size(1)});
    }
    multiply({.out = rows_of(out).at(0, first),
              .rows = out.size(0),
              .cols = cols,
              .terms = terms,
              .bf16_operands = bf16_operands});
  }

  // Adds an extra that is for some of the rows.
  void add(const ExtraDepth& extra) const {
    const Term term{dense_operand(extra.a), dense_operand(extra.b.t()), extra.a.size(1)};
    multiply({.out = rows_of(out).at(extra.row, extra.column),
              .rows = extra.a.size(0),
              .cols = extra.b.size(1),
              .terms = {&term, 1},
              .bf16_operands = bf16_operands,
              .accumulate = true});
  }
};

void check_rows(const at::Tensor& rows, int64_t width, Compute compute) {
  TORCH_CHECK(rows.dim() == 2 && rows.size(1) == width && rows.scalar_type() == activation_dtype(compute),
              "This frozen product takes ", activation_dtype(compute), " [tokens, ", width, "], not ",
              rows.scalar_type(), " ", rows.sizes());
}

}  // namespace

at::Tensor frozen_product(Context& context, const at::Tensor& x, std::span<const Matrix> parts,
                          Direction direction, Compute compute, std::span<const ExtraDepth> extras) {
  constexpr std::array kRoundings{at::kFloat, at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn};
  const bool forward = direction == Direction::forward;
  check_rows(x, product_width(parts, forward ? Direction::backward : Direction::forward), compute);
  bool by_rows = false;
  for (const ExtraDepth& extra : extras) {
    TORCH_CHECK(extra.row + extra.a.size(0) <= x.size(0) && extra.a.size(1) == extra.b.size(0), "Cannot add ",
                extra.a.sizes(), " by ", extra.b.sizes(), " to the product of ", x.size(0), " tokens");
    by_rows |= extra.a.size(0) < x.size(0);
  }
  // Extras for some of the rows are added to fp32 sums, which gives the bits of a product of those rows
  // alone.
  at::Tensor out = allocate({x.size(0), product_width(parts, direction)},
                            x.options().dtype(by_rows ? at::kFloat : x.scalar_type()));
  if (x.size(0) == 0) return out;

  const bool blocks =
      compute == Compute::fp8 && is_in_fp8_blocks(parts) && context.takes(Shortcut::fp8_blocks);
  const at::Tensor rounded = round_activations(x, direction, compute, blocks ? kFp8Block : x.size(1));
  const at::ScalarType rounding = blocks ? at::kFloat : kRoundings.at(static_cast<size_t>(compute));
  const Frozen product{out, rounding, x.scalar_type() == at::kBFloat16 && rounding != at::kFloat,
                       extras.first(by_rows ? 0 : extras.size())};
  // Forward, each part makes its own columns of the result. Backward, each is a term of one sum.
  std::vector<Term> terms;
  int64_t first = 0;
  for (const Matrix& part : parts) {
    terms.push_back({.a = {stored(rows_of(rounded).at(0, forward ? 0 : first))},
                     .b = {stored(part), forward != part.transposed, product.rounding},
                     .depth = forward ? part.in_features() : part.out_features()});
    if (forward) product.sum(first, part.out_features(), {terms.back()});
    first += part.out_features();
  }
  if (!forward) product.sum(0, out.size(1), terms);
  if (!by_rows) return out;
  for (const ExtraDepth& extra : extras) product.add(extra);
  return out.to(x.scalar_type());
}

void dense_product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, float alpha,
                   bool accumulate) {
  TORCH_CHECK(a.size(1) == b.size(0) && out.size(0) == a.size(0) && out.size(1) == b.size(1),
              "Cannot multiply ", a.sizes(), " by ", b.sizes(), " into ", out.sizes());
  const Term term{dense_operand(a), dense_operand(b.t()), a.size(1)};
  multiply({.out = rows_of(out),
            .rows = out.size(0),
            .cols = out.size(1),
            .terms = {&term, 1},
            .bf16_operands = a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16,
            .alpha = alpha,
            .accumulate = accumulate});
}

}  // namespace upcast::kernels::cpu

bool upcast::kernels::cpu_has_native_bf16() {
  return !cpu::supported_simd().empty() && cpu::simd().pairs;
}
