// The stand-ins take their arguments by name from LibTorch's own schemas, refuse what its CUDA source refuses
// or silently assumes, and round where its kernels round. They show that we call LibTorch as we have read it;
// only a GPU can show that the reading is right.
#include "tests/unit/cuda/simulator/pretend_gpu.h"

#include <ATen/BlasBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <driver_types.h>
#include <torch/library.h>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/launch.h"
#include "tests/unit/cuda/simulator/ledger.h"
#include "tests/unit/cuda/simulator/stand_in.h"

extern "C" const char* cudaGetErrorString(cudaError_t /*status*/) {
  return "refused by the simulator";
}

namespace upcast::kernels::cuda {

c10::Device current_device() {
  return simt::pretend_gpu().device;
}

int capability() {
  return simt::pretend_gpu().capability;
}

CUstream_st* current_stream() {
  return nullptr;
}

}  // namespace upcast::kernels::cuda

namespace upcast::simt {

PretendGpu& pretend_gpu() {
  static PretendGpu gpu;
  return gpu;
}

Ledger& ledger() {
  static Ledger counted;
  return counted;
}

bool& counts_only() {
  static bool only = false;
  return only;
}

namespace {

at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b, const Call& call) {
  TORCH_CHECK(a.scalar_type() == b.scalar_type() && a.element_size() == 2);
  TORCH_CHECK(call["out_dtype"].toScalarType() == at::kFloat);
  return a.to(at::kFloat).matmul(b.to(at::kFloat));
}

Results mm(const Call& call) {
  return {wide_product(call.tensor("self"), call.tensor("mat2"), call)};
}

Results mm_out(const Call& call) {
  const at::Tensor product = mm(call).front().toTensor();
  TORCH_CHECK(call.tensor("out").scalar_type() == at::kFloat &&
              call.tensor("out").sizes() == product.sizes());
  return {call.tensor("out").copy_(product)};
}

Results addmm_out(const Call& call) {
  const at::Tensor product =
      wide_product(call.tensor("mat1"), call.tensor("mat2"), call) * call["alpha"].toScalar();
  const at::Tensor out = call.tensor("out");
  TORCH_CHECK(out.scalar_type() == at::kFloat && out.sizes() == product.sizes());
  const double beta = call["beta"].toScalar().toDouble();
  return {out.copy_(beta == 0 ? product : product + call.tensor("self") * beta)};
}

Results scaled_mm_out(const Call& call) {
  const at::Tensor a = call.tensor("self");
  const at::Tensor b = call.tensor("mat2");
  const at::Tensor out = call.tensor("out");
  TORCH_CHECK(pretend_gpu().capability >= 89);
  TORCH_CHECK(a.scalar_type() == at::kFloat8_e4m3fn && b.scalar_type() == at::kFloat8_e4m3fn);
  TORCH_CHECK(b.size(0) % 16 == 0 && b.size(1) % 16 == 0);
  TORCH_CHECK(is_aligned(a) && is_aligned(b.t()) && is_aligned(out));
  TORCH_CHECK(out.scalar_type() == at::kBFloat16 && call["out_dtype"].toScalarType() == at::kBFloat16);
  TORCH_CHECK(out.size(0) == a.size(0) && out.size(1) == b.size(1) && !call["use_fast_accum"].toBool());
  const auto scales = [&](const char* name, at::IntArrayRef sizes) {
    at::Tensor values = call.tensor(name);
    TORCH_CHECK(values.scalar_type() == at::kFloat && values.sizes() == sizes && values.is_contiguous());
    TORCH_CHECK(is_aligned(values.flatten()));
    return values;
  };
  return {out.copy_(a.to(at::kFloat).mm(b.to(at::kFloat)) * scales("scale_a", {a.size(0), 1}) *
                    scales("scale_b", {1, b.size(1)}))};
}

Results block_scaled_mm_out(const Call& call) {
  const at::Tensor a = call.tensor("self");
  const at::Tensor b = call.tensor("mat2");
  const at::Tensor out = call.tensor("out");
  TORCH_CHECK(pretend_gpu().capability / 10 == 9 && !call["use_fast_accum"].toBool() &&
              call["bias"].isNone());
  TORCH_CHECK(a.scalar_type() == at::kFloat8_e4m3fn && b.scalar_type() == at::kFloat8_e4m3fn);
  TORCH_CHECK(a.size(0) % 4 == 0 && b.size(0) % 128 == 0 && b.size(1) % 128 == 0);
  TORCH_CHECK(is_aligned(a) && is_aligned(b.t()) && is_aligned(out) && out.scalar_type() == at::kBFloat16);
  TORCH_CHECK(out.size(0) == a.size(0) && out.size(1) == b.size(1));
  const auto scales = [&](const std::string& side, at::blas::ScalingType recipe, int64_t rows, int64_t cols) {
    TORCH_CHECK(call[("recipe_" + side).c_str()].toIntVector() == std::vector{static_cast<int64_t>(recipe)});
    at::Tensor values = call[("scale_" + side).c_str()].toTensorVector().at(0);
    TORCH_CHECK(values.scalar_type() == at::kFloat && values.sizes() == at::IntArrayRef({rows, cols}));
    TORCH_CHECK(values.strides() == at::IntArrayRef({1, rows}) && is_aligned(values.t()));
    return values;
  };
  const int64_t blocks = a.size(1) / 128;
  const at::Tensor of_a = scales("a", at::blas::ScalingType::BlockWise1x128, a.size(0), blocks);
  const at::Tensor of_b =
      scales("b", at::blas::ScalingType::BlockWise128x128, (blocks + 3) / 4 * 4, b.size(1) / 128);
  return {out.copy_((a.to(at::kFloat) * of_a.repeat_interleave(128, 1))
                        .mm(b.to(at::kFloat) *
                            of_b.slice(0, 0, blocks).repeat_interleave(128, 0).repeat_interleave(128, 1)))};
}

// The real one is a loop that waits for the device, except on these GPUs.
Results grouped_mm(const Call& call) {
  const at::Tensor a = call.tensor("self");
  const at::Tensor b = call.tensor("mat2");
  const at::Tensor ends = call.tensor("offs");
  TORCH_CHECK(pretend_gpu().capability / 10 == 9 || pretend_gpu().capability / 10 == 10);
  TORCH_CHECK(a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16);
  TORCH_CHECK(is_aligned(a) && (is_aligned(b) || is_aligned(b.mT())) && b.size(2) % 8 == 0);
  TORCH_CHECK(b.dim() == 3 && ends.numel() == b.size(0) && b.size(0) < 1024);
  const at::Tensor out = at::empty({a.size(0), b.size(2)}, a.options());
  int32_t begin = 0;
  for (int64_t group = 0; group < b.size(0) && !counts_only(); ++group) {
    const int32_t end = ends.data_ptr<int32_t>()[group];
    TORCH_CHECK(begin <= end && end <= a.size(0));
    out.slice(0, begin, end).copy_(a.slice(0, begin, end).to(at::kFloat).mm(b[group].to(at::kFloat)));
    begin = end;
  }
  return {out};
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// NOLINTNEXTLINE(bugprone-reserved-identifier): the macro's own names
TORCH_LIBRARY_IMPL(aten, CPU, library) {
  // LibTorch warns that its CPU _scaled_mm is replaced. That one has none of the GPU's limits.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  using torch::CppFunction;
  library.impl("mm.dtype", CppFunction::makeFromBoxedFunction<boxed<mm>>());
  library.impl("bmm.dtype", CppFunction::makeFromBoxedFunction<boxed<mm>>());
  library.impl("mm.dtype_out", CppFunction::makeFromBoxedFunction<boxed<mm_out>>());
  library.impl("addmm.dtype_out", CppFunction::makeFromBoxedFunction<boxed<addmm_out>>());
  library.impl("_scaled_mm.out", CppFunction::makeFromBoxedFunction<boxed<scaled_mm_out>>());
  library.impl("_scaled_mm_v2.out", CppFunction::makeFromBoxedFunction<boxed<block_scaled_mm_out>>());
  library.impl("_grouped_mm", CppFunction::makeFromBoxedFunction<boxed<grouped_mm>>());
}

}  // namespace
}  // namespace upcast::simt
