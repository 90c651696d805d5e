#include "src/engine/precision.h"

#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

TEST(Precision, AutoFollowsTheGpu) {
  EXPECT_EQ(choose_compute(ComputeChoice::automatic, at::kCUDA, 75), kernels::Compute::fp16);
  EXPECT_EQ(choose_compute(ComputeChoice::automatic, at::kCUDA, 80), kernels::Compute::bf16);
  EXPECT_EQ(choose_compute(ComputeChoice::fp8, at::kCUDA, 89), kernels::Compute::fp8);
  EXPECT_EQ(choose_compute(ComputeChoice::fp8, at::kCPU, 0), kernels::Compute::fp8);
}

TEST(Precision, AnOlderGpuIsRefusedWithTheRemedy) {
  expect_refusal([] { choose_compute(ComputeChoice::bf16, at::kCUDA, 75); },
                 "has 7.5. Use precision.compute=fp16");
  expect_refusal([] { choose_compute(ComputeChoice::fp8, at::kCUDA, 86); },
                 "has 8.6. Use precision.compute=bf16");
}

}  // namespace
}  // namespace upcast::testing
