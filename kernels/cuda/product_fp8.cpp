// fp8 GEMMs, by cuBLASLt or CUTLASS through LibTorch. The tensor cores of Ada and Hopper need both
// operands contiguous along k, so backward needs a transposed copy of the weights. It is made once for
// each visit to a stage.
#include <ATen/BlasBackend.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/_scaled_mm_v2.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/scaling_args.h"

namespace upcast::kernels::cuda {
namespace {

static_assert(kScaleBlock == kFp8Block);
constexpr int64_t kMultiple = 16;      // of a scaled product's three sizes
constexpr int64_t kScaleMultiple = 4;  // of the weights' block scales along the depth

// [lines, depth] in e4m3fn, padded with zeros, and what multiplies the codes back.
struct Operand {
  at::Tensor codes;
  at::Tensor scales;

  Operand(at::IntArrayRef sizes, at::IntArrayRef scale_sizes, at::Device device)
      : codes(at::empty(sizes, at::TensorOptions(device).dtype(at::kFloat8_e4m3fn))),
        scales(at::empty(scale_sizes, at::TensorOptions(device).dtype(at::kFloat))) {}
  explicit Operand(const std::vector<at::Tensor>& kept) : codes(kept[0]), scales(kept[1]) {}

  uint8_t* bytes() const { return static_cast<uint8_t*>(codes.data_ptr()); }
};

Operand with_row_scales(int64_t lines, int64_t depth, at::Device device) {
  const int64_t padded = round_up(lines, kMultiple);
  return {{padded, round_up(depth, kMultiple)}, {padded}, device};
}

// The parts' rows, one after the other.
Operand quantise_rows(Parts parts) {
  int64_t lines = 0;
  for (const Matrix& part : parts) lines += part.rows;
  Operand out = with_row_scales(lines, parts.front().cols, parts.front().data.device());
  int64_t row = 0;
  for (const Matrix& part : parts) {
    launch(QuantiseRowsArgs{.source = source(part),
                            .out = out.bytes() + row * out.codes.size(1),
                            .out_rows = &part == &parts.back() ? out.codes.size(0) - row : part.rows,
                            .out_stride = out.codes.size(1),
                            .inverse_scales = floats(out.scales) + row,
                            .scaling = RowScaling::fp8});
    row += part.rows;
  }
  return out;
}

// The columns of the stacked parts, as rows.
Operand quantise_columns(Parts parts) {
  int64_t depth = 0;
  for (const Matrix& part : parts) depth += part.rows;
  Operand out = with_row_scales(parts.front().cols, depth, parts.front().data.device());
  if (out.codes.numel() != parts.front().cols * depth) {
    out.codes.view(at::kByte).zero_();
    out.scales.zero_();
  }
  const at::Tensor largest = out.scales.new_zeros({parts.front().cols});
  for (const Matrix& part : parts) launch(ColumnMaxArgs{.source = source(part), .largest = floats(largest)});
  int64_t row = 0;
  for (const Matrix& part : parts) {
    launch(QuantiseColumnsArgs{.source = source(part),
                               .largest = floats(largest),
                               .out = out.bytes() + row,
                               .out_stride = out.codes.size(1),
                               .inverse_scales = floats(out.scales)});
    row += part.rows;
  }
  return out;
}

Operand weights_by_rows(Parts parts, Direction direction) {
  if (parts.size() > 1 && std::ranges::any_of(parts, &Matrix::transposed)) {
    const at::Tensor wide = empty_stack({.parts = parts}, at::kFloat, 0);
    stack({.parts = parts}, wide);
    const Matrix whole = Matrix::dense(wide[0]);
    return weights_by_rows({&whole, 1}, direction);
  }
  return (direction == Direction::forward) != parts.front().transposed ? quantise_rows(parts)
                                                                       : quantise_columns(parts);
}

Operand weights_in_blocks(Parts parts, Direction direction) {
  const bool forward = direction == Direction::forward;
  const Matrix& first = parts.front();
  if (forward && parts.size() == 1 && first.rows % kFp8Block == 0 &&
      first.cols % (kFp8Block * kScaleMultiple) == 0 && has_aligned_rows(first.data) &&
      has_aligned_rows(first.scales)) {
    return Operand({first.data, first.scales});
  }
  TORCH_CHECK(parts.size() <= kMostParts, "A product on a GPU has at most ", kMostParts, " parts.");
  const int64_t width = round_up(product_width(parts, direction), kFp8Block);
  const int64_t depth =
      round_up(product_width(parts, forward ? Direction::backward : Direction::forward), kFp8Block);
  Operand out({width, depth}, {width / kFp8Block, round_up(depth / kFp8Block, kScaleMultiple)},
              first.data.device());
  StackBlocksArgs args{.transposes = !forward,
                       .out = out.bytes(),
                       .scales = floats(out.scales),
                       .down = width / kFp8Block,
                       .across = depth / kFp8Block,
                       .scale_stride = out.scales.size(1)};
  for (const Matrix& part : parts) args.parts[args.count++] = source(part);
  launch(args);
  return out;
}

Operand weights_for_visit(Context& context, Parts parts, Direction direction, Prepared form) {
  return Operand(context.for_this_visit(visit_key(parts, form, direction), [&] {
    const Operand made =
        (form == Prepared::fp8_blocks ? weights_in_blocks : weights_by_rows)(parts, direction);
    return std::vector{made.codes, made.scales, parts.front().data};
  }));
}

at::Tensor empty_result(const Operand& left, const Operand& right) {
  return at::empty({left.codes.size(0), right.codes.size(0)}, left.codes.options().dtype(at::kBFloat16));
}

at::Tensor block_scaled_product(const at::Tensor& x, const Operand& right) {
  const int64_t tokens = round_up(x.size(0), kMultiple);
  const int64_t depth = right.codes.size(1);
  const Operand left({tokens, depth}, {depth / kFp8Block, tokens}, x.device());
  launch(QuantiseBlocksArgs{.source = rows(x),
                            .source_stride = x.stride(0),
                            .source_rows = x.size(0),
                            .source_cols = x.size(1),
                            .out = left.bytes(),
                            .inverse_scales = floats(left.scales),
                            .rows = tokens,
                            .cols = depth});
  using at::blas::ScalingType;
  constexpr auto kPlain = static_cast<int64_t>(at::blas::SwizzleType::NO_SWIZZLE);
  at::Tensor out = empty_result(left, right);
  return at::_scaled_mm_v2_out(out, left.codes, right.codes.t(), {left.scales.t()},
                               {static_cast<int64_t>(ScalingType::BlockWise1x128)}, {kPlain},
                               {right.scales.t()}, {static_cast<int64_t>(ScalingType::BlockWise128x128)},
                               {kPlain}, /*bias=*/{}, at::kBFloat16, /*contraction_dim=*/{},
                               /*use_fast_accum=*/false);
}

// The scales are powers of two, so every value is a bf16 number.
at::Tensor in_bf16(const Operand& operand) {
  at::Tensor wide = at::empty(operand.codes.sizes(), operand.codes.options().dtype(at::kBFloat16));
  widen({.encoding = Encoding::scaled,
         .rows = wide.size(0),
         .cols = wide.size(1),
         .data = operand.codes,
         .scales = operand.scales,
         .block_rows = 1,
         .block_cols = wide.size(1)},
        wide);
  return wide;
}

// Row scales are the one kind that Ada, Hopper and Blackwell all take.
at::Tensor row_scaled_product(Context& context, const at::Tensor& x, const Operand& right) {
  const Matrix tokens = Matrix::dense(x);
  const Operand left = quantise_rows({&tokens, 1});
  const at::Tensor product = through(context, Shortcut::fp8_rows, [&]() -> at::Tensor {
    at::Tensor out = empty_result(left, right);
    return at::_scaled_mm_out(out, left.codes, right.codes.t(), left.scales.view({-1, 1}),
                              right.scales.view({1, -1}),
                              /*bias=*/{}, /*scale_result=*/{}, at::kBFloat16, /*use_fast_accum=*/false);
  });
  return product.defined() ? product : at::mm(in_bf16(left), in_bf16(right).t());
}

}  // namespace

at::Tensor fp8_product(Context& context, const at::Tensor& x, Parts parts, Direction direction) {
  TORCH_CHECK(capability() >= 89, "fp8 products need compute capability 8.9 or later, and this GPU has ",
              capability() / 10, ".", capability() % 10, ". Set precision.compute=auto.");
  const auto weights = [&](Prepared form) { return weights_for_visit(context, parts, direction, form); };
  at::Tensor padded;
  if (capability() / 10 == 9 && is_in_fp8_blocks(parts)) {
    padded = through(context, Shortcut::fp8_blocks,
                     [&] { return block_scaled_product(x, weights(Prepared::fp8_blocks)); });
  }
  if (!padded.defined()) padded = row_scaled_product(context, x, weights(Prepared::fp8_rows));
  return padded.narrow(0, 0, x.size(0)).narrow(1, 0, product_width(parts, direction)).contiguous();
}

}  // namespace upcast::kernels::cuda
