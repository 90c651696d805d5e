// Through the CUDA operations, which leave spare columns beside their results, layers keep what they state.
#include <gtest/gtest.h>

#include "kernels/spare.h"
#include "tests/unit/cuda/simulator/pretend_gpu.h"
#include "tests/unit/model/support/layer_checks.h"

namespace upcast::testing {
namespace {

TEST(Footprints, HoldOnTheSimulatedGpu) {
  simt::pretend_gpu().device = at::kCPU;  // whose allocator can be watched
  const Pass settings{.kernels = &kernels::cuda_kernels(),
                      .device = at::kCUDA,
                      .compute = kernels::Compute::bf16,
                      .spare = kernels::kSpareMultiple};
  for (const LayerCase& layer : layer_cases()) {
    const KeptBytes kept = kept_bytes(layer, {.target_parameters = {"gate_up_proj", "down_proj"}}, settings);
    EXPECT_EQ(kept.stated, kept.measured) << layer.name;
  }
}

}  // namespace
}  // namespace upcast::testing
