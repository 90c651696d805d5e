// Matrix products, by cuBLAS and CUTLASS through LibTorch. Scratch comes from LibTorch's caching allocator,
// which hands the same memory to the next product on the stream without a call to the driver.
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <torch/headeronly/version.h>

#include <algorithm>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/operations.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::cuda {
namespace {

using Parts = std::span<const Matrix>;

constexpr int64_t kFp8Multiple = 16;  // of a scaled product's depth and width
constexpr int64_t kWidenedExpertBytes = int64_t{256} << 20;

int64_t out_features(Parts parts) {
  return reference::product_width(parts, Direction::forward);
}

// W [out, in] as a view, if the parts have the dtype already and follow each other in one buffer.
at::Tensor stacked_in_place(Parts parts, at::ScalarType dtype) {
  const Matrix& first = parts.front();
  int64_t rows = 0;
  for (const Matrix& part : parts) {
    const bool follows = part.data.is_alias_of(first.data) &&
                         part.data.storage_offset() == first.data.storage_offset() + rows * first.cols;
    const bool ready = part.encoding == Encoding::plain && part.data.scalar_type() == dtype &&
                       part.data.is_contiguous() && (!part.transposed || parts.size() == 1);
    if (!follows || !ready) return {};
    rows += part.rows;
  }
  return first.transposed ? first.data.t() : first.data.as_strided({rows, first.cols}, {first.cols, 1});
}

// W [out, in] in `dtype`: contiguous, or the transpose of a contiguous matrix if it is one transposed part.
at::Tensor stacked(Parts parts, at::ScalarType dtype) {
  if (at::Tensor view = stacked_in_place(parts, dtype); view.defined()) return view;
  const auto options = parts.front().data.options().dtype(dtype);
  const auto widen_transposed = [&](const Matrix& part) {
    const at::Tensor stored = at::empty({part.rows, part.cols}, options);
    widen(part, stored);
    return stored.t();
  };
  if (parts.size() == 1 && parts.front().transposed) return widen_transposed(parts.front());

  at::Tensor weights = at::empty({out_features(parts), parts.front().in_features()}, options);
  int64_t row = 0;
  for (const Matrix& part : parts) {
    const at::Tensor rows = weights.narrow(0, row, part.out_features());
    if (part.transposed) {
      rows.copy_(widen_transposed(part));
    } else {
      widen(part, rows);
    }
    row += part.out_features();
  }
  return weights;
}

// The right-hand side [depth, width] from W [..., out, in].
at::Tensor oriented(const at::Tensor& weights, Direction direction) {
  return direction == Direction::forward ? weights.mT() : weights;
}

// Rows in fp16 or e4m3fn, and what multiplies each of them back.
struct ScaledRows {
  at::Tensor values;
  at::Tensor inverse_scales;
};

int64_t padded_for_fp8(int64_t size) {
  return (size + kFp8Multiple - 1) / kFp8Multiple * kFp8Multiple;
}

// Room for `rows` x `depth` values in e4m3fn, with zeros up to `padded_rows` and to a multiple of the depth.
ScaledRows fp8_rows(int64_t rows, int64_t padded_rows, int64_t depth, at::Device device) {
  const auto options = at::TensorOptions(device);
  const at::Tensor bytes = at::empty({padded_rows, padded_for_fp8(depth)}, options.dtype(at::kByte));
  const at::Tensor inverse_scales = at::empty({padded_rows}, options.dtype(at::kFloat));
  if (bytes.numel() != rows * depth) {
    bytes.zero_();
    inverse_scales.zero_();
  }
  return {bytes.view(at::kFloat8_e4m3fn), inverse_scales};
}

// The parts' rows, one after the other.
void quantize_rows(const ScaledRows& out, Parts parts, RowScaling scaling) {
  int64_t row = 0;
  for (const Matrix& part : parts) {
    const int64_t stride = out.values.stride(0);
    launch(QuantizeRowsArgs{
        .source = source(part),
        .out = static_cast<uint8_t*>(out.values.data_ptr()) + row * stride * out.values.element_size(),
        .out_stride = stride,
        .inverse_scales = floats(out.inverse_scales) + row,
        .scaling = scaling});
    row += part.rows;
  }
}

// The columns of the stacked parts, as rows.
void quantize_columns(const ScaledRows& out, Parts parts) {
  const at::Tensor largest = at::zeros({parts.front().cols}, out.inverse_scales.options());
  for (const Matrix& part : parts) launch(ColumnMaxArgs{.source = source(part), .largest = floats(largest)});
  int64_t row = 0;
  for (const Matrix& part : parts) {
    launch(QuantizeColumnsArgs{.source = source(part),
                               .largest = floats(largest),
                               .out = static_cast<uint8_t*>(out.values.data_ptr()) + row,
                               .out_stride = out.values.stride(0),
                               .inverse_scales = floats(out.inverse_scales)});
    row += part.rows;
  }
}

// [width, depth]: the tensor cores of Ada and Hopper take both fp8 operands only with the depth contiguous,
// so backward needs a transposed copy.
ScaledRows fp8_weights(Parts parts, Direction direction, int64_t width, int64_t depth) {
  if (parts.size() > 1 && std::ranges::any_of(parts, &Matrix::transposed)) {
    const Matrix whole = Matrix::dense(stacked(parts, at::kFloat));
    return fp8_weights({&whole, 1}, direction, width, depth);
  }
  ScaledRows out = fp8_rows(width, padded_for_fp8(width), depth, parts.front().data.device());
  if ((direction == Direction::forward) != parts.front().transposed) {
    quantize_rows(out, parts, RowScaling::fp8);
  } else {
    quantize_columns(out, parts);
  }
  return out;
}

// Row scales are the one kind that Ada, Hopper and Blackwell all take.
void fp8_product(at::Tensor& out, const at::Tensor& x, Parts parts, Direction direction) {
  TORCH_CHECK(capability() >= 89, "fp8 products need compute capability 8.9 or later, and this GPU has ",
              capability() / 10, ".", capability() % 10, ". Set precision.compute=auto.");
  const ScaledRows left = fp8_rows(x.size(0), x.size(0), x.size(1), x.device());
  const Matrix tokens = Matrix::dense(x);
  quantize_rows(left, {&tokens, 1}, RowScaling::fp8);
  const ScaledRows right = fp8_weights(parts, direction, out.size(1), x.size(1));

  const int64_t width = right.values.size(0);
  at::Tensor padded = width == out.size(1) ? out : at::empty({x.size(0), width}, out.options());
  at::_scaled_mm_out(padded, left.values, right.values.t(), left.inverse_scales.view({-1, 1}),
                     right.inverse_scales.view({1, -1}), /*bias=*/{}, /*scale_result=*/{}, at::kBFloat16,
                     /*use_fast_accum=*/false);
  if (!padded.is_same(out)) out.copy_(padded.narrow(1, 0, out.size(1)));
}

void fp16_product(at::Tensor& out, const at::Tensor& x, Parts parts, Direction direction) {
  const ScaledRows left{at::empty(x.sizes(), x.options().dtype(at::kHalf)),
                        at::empty({x.size(0)}, out.options())};
  const Matrix tokens = Matrix::dense(x);
  quantize_rows(left, {&tokens, 1}, reference::fp16_scaling(direction));
  at::mm_out(out, left.values, oriented(stacked(parts, at::kHalf), direction), at::kFloat);
  launch(ScaleRowsArgs{.values = floats(out),
                       .scales = floats(left.inverse_scales),
                       .rows = out.size(0),
                       .cols = out.size(1)});
}

// `out` is contiguous.
void product_into(at::Tensor out, const at::Tensor& x, Parts parts, Direction direction, Compute compute) {
  if (x.size(0) == 0) return;
  if (compute == Compute::fp8) return fp8_product(out, x, parts, direction);
  if (compute == Compute::fp16) return fp16_product(out, x, parts, direction);
  at::mm_out(out, x, oriented(stacked(parts, x.scalar_type()), direction));
}

at::Tensor empty_result(const at::Tensor& x, Parts parts, Direction direction, Compute compute) {
  const bool forward = direction == Direction::forward;
  const int64_t depth = forward ? parts.front().in_features() : out_features(parts);
  TORCH_CHECK(x.size(1) == depth && x.scalar_type() == activation_dtype(compute), "A frozen product needs ",
              depth, " columns of ", activation_dtype(compute), ", but got ", x.scalar_type(), x.sizes(),
              ".");
  return at::empty({x.size(0), reference::product_width(parts, direction)}, x.options());
}

struct Expert {
  Parts parts;
  int64_t rows;
};

// LibTorch has a grouped kernel for bf16 on Hopper and the data-centre Blackwell. Elsewhere its operation is
// a loop that waits for the device, so we run the loop ourselves.
bool can_group(const at::Tensor& x, Parts all_parts, Parts of_one, Compute compute) {
  const int generation = capability() / 10;
  return compute == Compute::bf16 && (generation == 9 || generation == 10) && has_aligned_rows(x) &&
         x.stride(0) >= x.size(1) && out_features(of_one) % 8 == 0 && of_one.front().in_features() % 8 == 0 &&
         std::ranges::none_of(all_parts, &Matrix::transposed);
}

// bf16 [n, out, in] for the first n experts: as many as lie evenly spaced in their buffer, or else as many as
// the scratch may hold.
at::Tensor group_weights(std::span<const Expert> experts) {
  const int64_t out = out_features(experts.front().parts);
  const int64_t in = experts.front().parts.front().in_features();
  const int64_t most = std::min<int64_t>(std::ssize(experts), UploadArgs::kCapacity);

  if (const at::Tensor first = stacked_in_place(experts.front().parts, at::kBFloat16); first.defined()) {
    int64_t count = 1;
    int64_t spacing = out * in;
    for (; count < most; ++count) {
      const at::Tensor next = stacked_in_place(experts[count].parts, at::kBFloat16);
      if (!next.defined() || !next.is_alias_of(first)) break;
      const int64_t distance = next.storage_offset() - first.storage_offset();
      if (count == 1 && distance > 0) spacing = distance;
      if (distance != count * spacing) break;
    }
    return first.as_strided({count, out, in}, {spacing, in, 1});
  }
  const int64_t count = std::clamp<int64_t>(kWidenedExpertBytes / (2 * out * in), 1, most);
  std::vector<Matrix> parts;
  for (const Expert& expert : experts.first(count)) {
    parts.insert(parts.end(), expert.parts.begin(), expert.parts.end());
  }
  return stacked(parts, at::kBFloat16).view({count, out, in});
}

// The product of as many leading experts as go together. Drops them from `experts`, and returns their rows.
int64_t grouped_product(const at::Tensor& out, const at::Tensor& x, std::span<const Expert>& experts,
                        Direction direction) {
  const at::Tensor weights = group_weights(experts);
  const at::Tensor ends = at::empty({weights.size(0)}, x.options().dtype(at::kInt));
  UploadArgs upload{.count = static_cast<int>(weights.size(0)), .out = ends.data_ptr<int32_t>()};
  int64_t rows = 0;
  for (int i = 0; i < upload.count; ++i) upload.values[i] = static_cast<int32_t>(rows += experts[i].rows);
  launch(upload);
  out.narrow(0, 0, rows).copy_(at::_grouped_mm(x.narrow(0, 0, rows), oriented(weights, direction), ends));
  experts = experts.subspan(upload.count);
  return rows;
}

}  // namespace

at::Tensor frozen_product(const at::Tensor& x, Parts parts, Direction direction, Compute compute) {
  at::Tensor out = empty_result(x, parts, direction, compute);
  product_into(out, x, parts, direction, compute);
  return out;
}

void add_frozen_product(const at::Tensor& out, const at::Tensor& x, Parts parts) {
  dense_product(out, x, stacked(parts, at::kBFloat16).t(), 1, /*accumulate=*/true);
}

at::Tensor expert_product(const at::Tensor& x, std::span<const int64_t> counts, Parts parts,
                          Direction direction, Compute compute) {
  const size_t each = parts.size() / counts.size();
  at::Tensor out = empty_result(x, parts.first(each), direction, compute);
  std::vector<Expert> used;
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    if (counts[expert] > 0) used.push_back({parts.subspan(expert * each, each), counts[expert]});
  }
  int64_t row = 0;
  if (can_group(x, parts, parts.first(each), compute)) {
    for (std::span<const Expert> left = used; !left.empty();) {
      row += grouped_product(out.slice(0, row), x.slice(0, row), left, direction);
    }
    return out;
  }
  for (const Expert& expert : used) {
    product_into(out.narrow(0, row, expert.rows), x.narrow(0, row, expert.rows), expert.parts, direction,
                 compute);
    row += expert.rows;
  }
  return out;
}

// With beta 0, cuBLAS does not read `out`.
void dense_product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, float alpha,
                   bool accumulate) {
  if (out.numel() == 0) return;
  if (a.size(1) == 0) {
    if (!accumulate) out.zero_();
    return;
  }
  const int beta = accumulate ? 1 : 0;
  at::Tensor result = out;
  if (out.scalar_type() == a.scalar_type()) {
    result.addmm_(a, b, beta, alpha);
  } else if constexpr (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11) {
    at::addmm_out(result, result, a, b, at::kFloat, beta, alpha);
  } else {
    // LibTorch 2.10 can refuse to add a 16-bit product to fp32 values.
    if (!accumulate) result.zero_();
    result.add_(at::mm(a, b, at::kFloat), alpha);
  }
}

}  // namespace upcast::kernels::cuda
