// Dequantising a stored matrix, and the merge's rounding.
#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {
namespace {

// Dequantises `matrix` chunk by chunk, calls change(values, flat index, count) on each, and rounds
// it into `out`.
void convert(const Matrix& matrix, const at::Tensor& out,
             c10::function_ref<void(float*, int64_t, int64_t)> change) {
  TORCH_CHECK(out.is_contiguous() && out.numel() == matrix.rows * matrix.cols, "Cannot widen a ", matrix.rows,
              " x ", matrix.cols, " matrix into ", out.sizes(), " with strides ", out.strides());
  const Stored source = stored(matrix);
  char* const bytes = static_cast<char*>(out.data_ptr());
  for_each_share(matrix.rows, matrix.cols, [&](int64_t begin, int64_t end) {
    alignas(64) float values[kDecodeChunk];
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t col = 0; col < matrix.cols; col += kDecodeChunk) {
        const int64_t count = std::min(kDecodeChunk, matrix.cols - col);
        const int64_t index = row * matrix.cols + col;
        simd().decode(source, row, col, count, values);
        change(values, index, count);
        simd().encode(values, count, out.scalar_type(), bytes + index * out.element_size());
      }
    }
  });
}

}  // namespace

void widen(const Matrix& matrix, const at::Tensor& out) {
  convert(matrix, out, [](float*, int64_t, int64_t) {});
}

at::Tensor widen_add_round(const Matrix& base, const at::Tensor& delta, const Rounding& rounding) {
  at::Tensor out = allocate({base.rows, base.cols}, rounding.dtype);
  const at::Tensor dense_delta = delta.defined() ? delta.contiguous() : delta;
  const float* const added = floats_of(dense_delta);
  convert(base, out, [&](float* values, int64_t index, int64_t count) {
    simd().add_clamp(values, added ? added + index : nullptr, count, rounding, index);
  });
  return out;
}

}  // namespace upcast::kernels::cpu
