#include "src/base/codecs/packed_matrix.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "kernels/kernels.h"
#include "src/base/codecs/codec.h"

namespace upcast {
namespace {

int64_t bytes_of(const MatrixTensors::Tensor& tensor) {
  return c10::multiply_integers(tensor.shape) * static_cast<int64_t>(at::elementSize(tensor.dtype));
}

// Each tensor starts on a 16-byte boundary.
PackedSizes pack(const MatrixTensors& tensors) {
  PackedSizes sizes;
  sizes.total = sizes.data = bytes_of(tensors.data);
  const auto append = [&](const MatrixTensors::Tensor& tensor, int64_t& start) {
    if (tensor.shape.empty()) return;
    start = divide_up(sizes.total, 16) * 16;
    sizes.total = start + bytes_of(tensor);
  };
  append(tensors.scales, sizes.scales_at);
  append(tensors.nested, sizes.nested_at);
  return sizes;
}

// A layer of experts needs over a thousand views, so they skip the dispatcher.
at::Tensor view_as(const at::Tensor& bytes, int64_t offset, const MatrixTensors::Tensor& tensor) {
  if (tensor.shape.empty()) return {};
  auto view =
      at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(bytes.storage()),
                                               bytes.key_set(), c10::scalarTypeToTypeMeta(tensor.dtype));
  view.unsafeGetTensorImpl()->set_storage_offset((bytes.storage_offset() + offset) / view.element_size());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(tensor.shape);
  return view;
}

}  // namespace

PackedSizes::PackedSizes(const WeightFormat& format, int64_t rows, int64_t cols)
    : PackedSizes(pack(format.codec().in_memory(format, rows, cols))) {}

kernels::Matrix view_matrix(const WeightFormat& format, int64_t rows, int64_t cols, const at::Tensor& bytes,
                            int64_t offset) {
  const MatrixTensors tensors = format.codec().in_memory(format, rows, cols);
  const PackedSizes sizes = pack(tensors);
  TORCH_CHECK(offset + sizes.total <= bytes.numel(), "a matrix lies outside its buffer");
  return {.encoding = format.encoding,
          .rows = rows,
          .cols = cols,
          .data = view_as(bytes, offset, tensors.data),
          .scales = view_as(bytes, offset + sizes.scales_at, tensors.scales),
          .nested = view_as(bytes, offset + sizes.nested_at, tensors.nested),
          .block_rows = format.block_rows,
          .block_cols = format.block_cols};
}

kernels::Matrix new_matrix(const WeightFormat& format, int64_t rows, int64_t cols) {
  return view_matrix(format, rows, cols, at::zeros({PackedSizes(format, rows, cols).total}, at::kByte), 0);
}

std::span<const std::byte> packed_bytes(const kernels::Matrix& matrix) {
  return {static_cast<const std::byte*>(matrix.data.const_data_ptr()), matrix.data.storage().nbytes()};
}

kernels::Matrix quantise(const WeightFormat& format, int64_t rows, int64_t cols, const RowReader& read,
                         const ScaleRule& rule) {
  kernels::Matrix matrix = new_matrix(format, rows, cols);
  format.scaled_codec().quantise(matrix, read, rule);
  return matrix;
}

at::Tensor decode(const kernels::Matrix& matrix) {
  if (matrix.encoding == kernels::Encoding::plain) return matrix.data.to(at::kFloat);
  at::Tensor values = at::empty({matrix.rows, matrix.cols}, at::kFloat);
  kernels::cpu_kernels().widen(matrix, values);
  return values;
}

std::vector<float> block_scales(const kernels::Matrix& matrix) {
  const WeightFormat format = WeightFormat::of(matrix);
  if (!format.has_scales()) return {1};
  return format.scaled_codec().block_scales(matrix);
}

bool same_codes(const WeightFormat& from, const WeightFormat& to) {
  return from == to || (from.has_scales() && from.scaled_codec().with_fp32_scales(from) == to);
}

kernels::Matrix with_same_codes(const kernels::Matrix& matrix, const WeightFormat& to) {
  if (WeightFormat::of(matrix) == to) return matrix;
  kernels::Matrix result = new_matrix(to, matrix.rows, matrix.cols);
  result.data.copy_(matrix.data);
  std::ranges::copy(block_scales(matrix), result.scales.data_ptr<float>());
  return result;
}

}  // namespace upcast
