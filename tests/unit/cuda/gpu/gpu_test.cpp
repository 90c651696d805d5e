// cuda_kernels() on a real GPU. Without one every test is skipped, and the program exits with status 77.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include "kernels/cuda/gpu.h"
#include "tests/unit/kernels/cases/cuda_cases.h"

namespace upcast::kernels::checks {
namespace {

using testing::IsEmpty;

constexpr int kSkipped = 77;

// Why CUDA cannot be used, or nothing.
std::string obstacle() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status != cudaSuccess ? cudaGetErrorString(status) : count == 0 ? "no device" : "";
}

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!obstacle().empty()) GTEST_SKIP() << "No usable GPU: " << obstacle();
  }
};

class GpuOperation : public Gpu, public testing::WithParamInterface<std::string> {};

TEST_P(GpuOperation, MatchesTheReference) {
  EXPECT_THAT(failures(cuda_cases(), GetParam(), cuda::current_device(), cuda::capability()), IsEmpty());
}

TEST_P(GpuOperation, MatchesTheReferenceAtModelSizes) {
  EXPECT_THAT(failures(model_sized_cases(), GetParam(), cuda::current_device(), cuda::capability()),
              IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(All, GpuOperation, testing::ValuesIn(kOperations),
                         [](const auto& operation) { return operation.param; });

TEST_F(Gpu, SumOfSquaresRepeatsBitForBit) {
  const at::Tensor values = at::randn({30'000'001}, at::TensorOptions(cuda::current_device()));
  const at::Tensor first = cuda_kernels().sum_of_squares(values);
  for (int repeat = 0; repeat < 20; ++repeat) EXPECT_TRUE(cuda_kernels().sum_of_squares(values).equal(first));
}

TEST_F(Gpu, WidensMoreThanTwoBillionValues) {
  constexpr int64_t kRows = (1 << 15) + 1;
  constexpr int64_t kCols = 1 << 16;
  size_t free = 0;
  size_t total = 0;
  ASSERT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  if (free < size_t{4} * kRows * kCols) GTEST_SKIP() << "Needs 8 GiB of free GPU memory.";

  const auto options = at::TensorOptions(cuda::current_device());
  const at::Tensor codes = at::empty({kRows, kCols}, options.dtype(at::kByte)).fill_(0x38);  // 1.0
  codes[kRows - 1].fill_(0x40);                                                              // 2.0
  const at::Tensor out = at::empty({kRows, kCols}, options.dtype(at::kHalf)).zero_();
  cuda_kernels().widen(Matrix::dense(codes.view(at::kFloat8_e4m3fn)), out);
  EXPECT_TRUE((out[0] == 1).all().item<bool>());
  EXPECT_TRUE((out[kRows - 2] == 1).all().item<bool>());
  EXPECT_TRUE((out[kRows - 1] == 2).all().item<bool>());
}

}  // namespace
}  // namespace upcast::kernels::checks

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  const bool none_ran =
      !GTEST_FLAG_GET(list_tests) && testing::UnitTest::GetInstance()->successful_test_count() == 0;
  return status == 0 && none_ran ? upcast::kernels::checks::kSkipped : status;
}
