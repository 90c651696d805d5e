#include "kernels/cpu/work.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>

namespace upcast::kernels::cpu {

at::Tensor allocate(at::IntArrayRef sizes, const at::TensorOptions& options) {
  return at::empty(sizes, options);
}

Rows rows_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const bool bf16 = tensor.scalar_type() == at::kBFloat16;
  TORCH_CHECK(bf16 || tensor.scalar_type() == at::kFloat, "CPU kernels take fp32 or bf16, not ",
              tensor.scalar_type());
  TORCH_CHECK(tensor.numel() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) == 1,
              "CPU kernels take dense rows, not strides ", tensor.strides());
  return {tensor.data_ptr(), tensor.stride(0), bf16};
}

float* floats_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.is_contiguous(), "CPU kernels take this tensor contiguous, not with strides ",
              tensor.strides());
  return tensor.data_ptr<float>();
}

void multiply_views(View out, View a, View b, int64_t m, int64_t words, int64_t n, float alpha,
                    bool accumulate, bool pairs) {
  const Simd& isa = simd();
  isa.multiply({.rows = m,
                .cols = n,
                .depth = words,
                .pairs = pairs,
                .a = a.data,
                .a_row_stride = a.stride * kWordBytes,
                .a_depth_stride = a.col_stride * kWordBytes,
                .b = b.data,
                .b_panel_stride = isa.panel_cols * kWordBytes,
                .b_depth_stride = b.stride * kWordBytes,
                .alpha = alpha,
                .addend = accumulate ? out.rows() : Rows{},
                .out = out.rows()});
}

void sum_over_group(const at::Tensor& shares, const at::Tensor& out) {
  const int64_t tokens = out.size(0);
  const int64_t dim = out.size(2);
  const int64_t group = shares.size(0) / out.size(1);
  float* const data = floats_of(shares);
  const Rows rows = rows_of(out);
  for_each_share(out.size(1) * tokens, group * dim, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t head = item / tokens;
      const int64_t token = item % tokens;
      float* const sum = data + (head * group * tokens + token) * dim;
      for (int64_t member = 1; member < group; ++member) {
        const float* const share = sum + member * tokens * dim;
        for (int64_t i = 0; i < dim; ++i) sum[i] += share[i];
      }
      simd().encode(sum, dim, out.scalar_type(), rows.at(token, head * dim).data);
    }
  });
}

Stored stored(const Matrix& matrix) {
  TORCH_CHECK(matrix.spare > 0 || matrix.data.is_contiguous(),
              "A Matrix must be contiguous, not with strides ", matrix.data.strides());
  const float* nested = floats_of(matrix.nested);
  return {.encoding = matrix.encoding,
          .dtype = matrix.data.scalar_type(),
          .data = matrix.data.const_data_ptr(),
          .stride = matrix.cols + matrix.spare,
          .scales = matrix.scales.defined() ? matrix.scales.const_data_ptr() : nullptr,
          .scale_dtype = matrix.scales.defined() ? matrix.scales.scalar_type() : at::kFloat,
          .nested = nested,
          .nested_offset = nested ? nested[matrix.nested.numel() - 1] : 0,
          .block_rows = matrix.block_rows,
          .block_cols = matrix.block_cols};
}

Stored stored(const Rows& rows) {
  return {.dtype = rows.bf16 ? at::kBFloat16 : at::kFloat, .data = rows.data, .stride = rows.stride};
}

float* Scratch::floats(int64_t count) {
  if (count > capacity_) {
    capacity_ = 0;
    memory_.clear();
    memory_ = c10::GetDefaultCPUAllocator()->allocate(count * sizeof(float));
    // Spare lanes are computed on and never stored, but a leftover subnormal in one would be slow.
    std::fill_n(static_cast<float*>(memory_.get()), count, 0.0F);
    capacity_ = count;
  }
  return static_cast<float*>(memory_.get());
}

void for_each_share(int64_t count, int64_t width, c10::function_ref<void(int64_t, int64_t)> body) {
  constexpr int64_t kLeastElements = 16384;
  at::parallel_for(0, count, divide_up(kLeastElements, std::max<int64_t>(width, 1)), body);
}

void for_each_task(int64_t count, c10::function_ref<void(int64_t)> body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, count, 1, [&](int64_t, int64_t) {
    for (int64_t task = next++; task < count; task = next++) body(task);
  });
}

}  // namespace upcast::kernels::cpu
