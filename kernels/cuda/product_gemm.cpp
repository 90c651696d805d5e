// GEMMs whose operands are already in the compute dtype: cuBLAS for one matrix, and for experts LibTorch's
// grouped GEMM or ours.
#include <ATen/Context.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <torch/headeronly/version.h>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/product.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

void grouped(Context& context, const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
             const at::Tensor& ends, float alpha, bool accumulate) {
  if (out.numel() == 0) return;
  const bool sums_rows = out.dim() == 3;
  const bool laid_out = sums_rows ? a.stride(0) == 1 && b.stride(1) == 1
                                  : a.stride(1) == 1 && (b.stride(1) == 1 || b.stride(2) == 1);
  const bool has_instruction =
      a.scalar_type() == at::kHalf ? !sums_rows : a.scalar_type() == at::kBFloat16 && capability() >= 80;
  launch(GroupedArgs{
      .a = strided(a),
      .b = strided(b),
      .out = strided(out),
      .ends = static_cast<const int32_t*>(address(ends, at::kInt)),
      .experts = static_cast<int>(ends.numel()),
      .height = a.size(0),
      .depth = a.size(1),
      .width = b.size(-1),
      .sums_rows = sums_rows,
      .alpha = alpha,
      .accumulate = accumulate,
      .tensor_cores = laid_out && has_instruction && context.takes(Shortcut::tensor_core_experts)});
}

// LibTorch has a grouped kernel for bf16 on Hopper and the data-centre Blackwell. Elsewhere its operation is
// a loop that waits for the device.
bool library_can_group(const at::Tensor& a, const at::Tensor& b) {
  constexpr int64_t kMostGroups = 1023;
  const int generation = capability() / 10;
  return a.scalar_type() == at::kBFloat16 && (generation == 9 || generation == 10) && a.size(0) > 0 &&
         b.size(0) <= kMostGroups && has_aligned_rows(a) && a.stride(0) >= a.size(1) && has_aligned_rows(b) &&
         std::max(b.stride(1), b.stride(2)) % kAlignedValues == 0 && b.size(1) % kAlignedValues == 0 &&
         b.size(2) % kAlignedValues == 0;
}

}  // namespace

// By default LibTorch lets cuBLAS reduce a split-K GEMM in 16 bits, and an environment variable can turn fp32
// GEMMs into TF32.
void require_fp32_accumulation() {
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16AccumulationCuBLAS(false);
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
  } else if (!accumulate && alpha == 1) {
    at::mm_out(result, a, b, at::kFloat);
  } else if constexpr (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11) {
    at::addmm_out(result, result, a, b, at::kFloat, beta, alpha);
  } else {
    // LibTorch 2.10 can refuse to add a 16-bit product to fp32 values.
    if (!accumulate) result.zero_();
    result.add_(at::mm(a, b, at::kFloat), alpha);
  }
}

void multiply(Context& context, const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
              const at::Tensor& ends, bool accumulate) {
  if (ends.defined()) return grouped(context, out, a, b, ends, 1, accumulate);
  dense_product(out, a, b.dim() == 3 ? b[0] : b, 1, accumulate);
}

at::Tensor with_bias(at::Tensor out, const at::Tensor& bias, const at::Tensor& ends) {
  if (!bias.defined()) return out;
  if (!ends.defined()) return out.add_(bias);
  TORCH_CHECK(bias.sizes() == at::IntArrayRef({ends.numel(), out.size(1)}), "The experts' biases are ",
              bias.sizes(), ".");
  launch(ExpertBiasArgs{.values = activation_rows(out),
                        .biases = activation_rows(bias),
                        .ends = static_cast<const int32_t*>(address(ends, at::kInt)),
                        .experts = static_cast<int>(ends.numel()),
                        .rows = out.size(0),
                        .width = out.size(1)});
  return out;
}

at::Tensor product(Context& context, const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                   const at::Tensor& bias, int64_t spare) {
  if (bias.defined() && !ends.defined()) return at::addmm(bias, a, b[0]);
  if (ends.defined() && library_can_group(a, b)) {
    at::Tensor out = through(context, Shortcut::library_experts, [&] { return at::_grouped_mm(a, b, ends); });
    if (out.defined()) return with_bias(out, bias, ends);
  }
  at::Tensor out = empty_rows(a.size(0), b.size(2), ends.defined() ? 0 : spare, a.options());
  multiply(context, out, a, b, ends, /*accumulate=*/false);
  return with_bias(out, bias, ends);
}

// Ours and not LibTorch's, whose grouped result is bf16 and, for an expert without rows, may be garbage.
void add_outer_product(Context& context, const at::Tensor& gradient, const at::Tensor& a, const at::Tensor& b,
                       const at::Tensor& ends, float alpha) {
  if (ends.defined()) return grouped(context, gradient, a.t(), b, ends, alpha, /*accumulate=*/true);
  cuda_kernels().add_product(gradient, a.t(), b, alpha);
}

}  // namespace upcast::kernels::cuda
