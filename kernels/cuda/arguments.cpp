#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "kernels/arithmetic.h"
#include "kernels/codebooks.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels::cuda {
namespace {

Type type_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return Type::fp32;
    case at::kBFloat16:
      return Type::bf16;
    case at::kHalf:
      return Type::fp16;
    case at::kFloat8_e4m3fn:
      return Type::e4m3;
    case at::kFloat8_e5m2:
      return Type::e5m2;
    case at::kFloat8_e8m0fnu:
      return Type::e8m0;
    default:
      TORCH_CHECK(false, "The CUDA kernels take no ", dtype, " values.");
  }
}

// `first_dense` is the first dimension that must have no gaps.
void* checked_address(const at::Tensor& tensor, int64_t first_dense) {
  TORCH_CHECK(tensor.device() == current_device(), "A CUDA kernel on ", current_device(),
              " was given a tensor on ", tensor.device(), ".");
  int64_t stride = 1;
  for (int64_t dim = tensor.dim() - 1; dim >= first_dense && tensor.numel() > 0; --dim) {
    TORCH_CHECK(tensor.size(dim) == 1 || tensor.stride(dim) == stride, "A CUDA kernel needs dimensions from ",
                first_dense, " on to be contiguous, but got sizes ", tensor.sizes(), " with strides ",
                tensor.strides(), ".");
    stride *= tensor.size(dim);
  }
  return tensor.data_ptr();
}

}  // namespace

void* address(const at::Tensor& tensor, at::ScalarType dtype) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.scalar_type() == dtype, "A CUDA kernel needs ", dtype, " values, but got ",
              tensor.scalar_type(), ".");
  return checked_address(tensor, 0);
}

Array array(const at::Tensor& tensor) {
  return tensor.defined() ? Array{checked_address(tensor, 0), type_of(tensor.scalar_type())} : Array{};
}

Array rows(const at::Tensor& tensor) {
  return tensor.defined() ? Array{checked_address(tensor, 1), type_of(tensor.scalar_type())} : Array{};
}

Rows activation_rows(const at::Tensor& tensor) {
  const Array values = rows(tensor);
  TORCH_CHECK(values.type == Type::fp32 || values.type == Type::bf16, "Activations must be fp32 or bf16.");
  return {values, tensor.defined() ? tensor.stride(0) : 0};
}

Array activations(const at::Tensor& tensor) {
  activation_rows(tensor);
  return array(tensor);
}

Array anywhere(const at::Tensor& tensor) {
  return {checked_address(tensor, tensor.dim()), type_of(tensor.scalar_type())};
}

Source source(const Matrix& matrix) {
  Source result{.rows = matrix.rows, .cols = matrix.cols, .stride = matrix.cols};
  if (is_grouped(matrix.encoding)) {
    TORCH_CHECK(matrix.block_cols % 8 == 0 && matrix.cols % matrix.block_cols == 0, "Groups of ",
                matrix.block_cols, " do not suit rows of ", matrix.cols, ".");
    result.codes = static_cast<const uint8_t*>(address(matrix.data, at::kByte));
    result.nested = floats(matrix.nested);
    result.block_cols = matrix.block_cols;
    result.group_scales = array(matrix.scales);
    result.integer_codes = matrix.encoding == Encoding::int4;
    return result;
  }
  if (matrix.encoding == Encoding::nf4) {
    result.codes = static_cast<const uint8_t*>(address(matrix.data, at::kByte));
    result.codebooks = codebooks();
  } else {
    result.values = rows(matrix.data);
    result.stride = matrix.data.stride(0);
  }
  if (matrix.encoding == Encoding::plain) return result;

  result.block_rows = matrix.block_rows;
  result.block_cols = matrix.block_cols;
  result.scale_stride = divide_up(matrix.cols, matrix.block_cols);
  if (matrix.nested.defined()) {
    result.scale_codes = static_cast<const uint8_t*>(address(matrix.scales, at::kByte));
    result.nested = floats(matrix.nested);
    result.nested_offset = result.nested + matrix.nested.numel() - 1;
  } else {
    result.scales = floats(matrix.scales);
  }
  return result;
}

const Codebooks* codebooks() {
  static std::mutex mutex;
  // Never destroyed: at exit the CUDA runtime may be gone first.
  static auto& copies = *new std::map<c10::DeviceIndex, at::Tensor>;
  const std::scoped_lock lock(mutex);
  at::Tensor& copy = copies[current_device().index()];
  if (!copy.defined()) {
    const at::Tensor bytes = at::empty({sizeof(Codebooks)}, at::kByte);
    auto* values = static_cast<Codebooks*>(bytes.data_ptr());
    std::ranges::copy(nf4_codebook(), values->nf4);
    std::ranges::copy(dynamic_codebook(true), values->dynamic_signed);
    std::ranges::copy(dynamic_codebook(false), values->dynamic_unsigned);
    copy = bytes.to(current_device());
  }
  return static_cast<const Codebooks*>(copy.const_data_ptr());
}

bool has_aligned_rows(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 &&
         tensor.stride(0) * tensor.element_size() % 16 == 0;
}

}  // namespace upcast::kernels::cuda
