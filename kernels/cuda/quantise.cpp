// Quantising at load: one launch for fp8 or NF4, and two more for NF4's double quantisation.
#include <ATen/ops/empty.h>

#include <bit>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/quantise_args.h"

namespace upcast::kernels::cuda {
namespace {

uint8_t* codes_of(const at::Tensor& tensor) {
  return static_cast<uint8_t*>(address(tensor, at::kByte));
}

void quantise_nf4(const Matrix& out, const at::Tensor& values) {
  static_assert(NestScalesArgs::kBlock == kNestedBlock);
  TORCH_CHECK(std::has_single_bit<uint64_t>(out.block_cols) && out.block_cols >= 8 && out.block_cols <= 256,
              "The CUDA kernels quantise to NF4 in blocks of 8, 16, ... or 256 values, not ", out.block_cols,
              ".");
  const bool nested = out.nested.defined();
  const at::Tensor absmax = nested ? at::empty(out.scales.sizes(), out.nested.options()) : out.scales;
  launch(QuantiseNf4Args{.values = array(values),
                         .size = values.numel(),
                         .block = static_cast<int>(out.block_cols),
                         .codes = codes_of(out.data),
                         .absmax = floats(absmax),
                         .codebooks = codebooks()});
  if (!nested) return;
  float* mean = floats(out.nested) + out.nested.numel() - 1;
  launch(MeanScaleArgs{.absmax = floats(absmax), .size = absmax.numel(), .mean = mean});
  launch(NestScalesArgs{.absmax = floats(absmax),
                        .size = absmax.numel(),
                        .mean = mean,
                        .codes = codes_of(out.scales),
                        .nested = floats(out.nested),
                        .codebooks = codebooks()});
}

}  // namespace

void quantise(const Matrix& out, const at::Tensor& values) {
  TORCH_CHECK(out.encoding != Encoding::plain && !is_grouped(out.encoding) &&
                  values.sizes() == at::IntArrayRef({out.rows, out.cols}),
              "Cannot quantise ", values.sizes(), " values into this ", out.rows, " x ", out.cols,
              " matrix.");
  if (out.encoding == Encoding::nf4) return quantise_nf4(out, values);
  launch(QuantiseTilesArgs{.values = array(values),
                           .rows = out.rows,
                           .cols = out.cols,
                           .block_rows = out.block_rows,
                           .block_cols = out.block_cols,
                           .out = array(out.data),
                           .largest_code = float_format(out.data.scalar_type()).largest,
                           .scales = floats(out.scales)});
}

}  // namespace upcast::kernels::cuda
