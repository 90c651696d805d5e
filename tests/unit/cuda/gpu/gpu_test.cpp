// cuda_kernels() on a real GPU. Without one every test is skipped, and the program exits with status 77.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include "kernels/checks/cases.h"
#include "kernels/cuda/gpu.h"
#include "tests/unit/cuda/cases/cuda_cases.h"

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

// The widths of real models, which fill every multiprocessor and reach other kernels of cuBLAS.
std::vector<Case> model_sized_cases() {
  constexpr Storage kFp8{
      .encoding = Encoding::scaled, .dtype = at::kFloat8_e4m3fn, .block_rows = 128, .block_cols = 128};
  constexpr Storage kNf4{.encoding = Encoding::nf4, .block_cols = 64, .nested = true};
  constexpr RowsSetup kRows{.dtype = at::kBFloat16, .tokens = 1000, .width = 4096};
  std::vector<Case> cases{
      widen_case({.storage = kFp8, .rows = 3072, .cols = 4096, .out = at::kBFloat16}),
      widen_case({.storage = kNf4, .rows = 3072, .cols = 4096, .out = at::kBFloat16}),
      widen_add_round_case(
          {.storage = kFp8, .rows = 1536, .cols = 3072, .out = at::kFloat8_e4m3fn, .stochastic = true}),
      dense_case({.m = 2048, .k = 1024, .n = 16}),
      dense_case(
          {.m = 16, .k = 1024, .n = 4096, .dtype = at::kBFloat16, .transpose_a = true, .accumulate = true}),
      norm_case({.rows = kRows}),
      rope_case({.rows = {.dtype = at::kBFloat16, .tokens = 1000, .width = 128},
                 .heads = 32,
                 .pairs = 64,
                 .gain = true}),
      activation_case(kRows, Activation::silu, true),
      softmax_case({.dtype = at::kBFloat16, .tokens = 64, .width = 151'936}, 0),
      softmax_case({.tokens = 64, .width = 50'257}, 30),
      dropout_case(kRows, 0.1F),
      sum_of_squares_case(20'000'003, Values::ordinary),
      adamw_case(4'000'001, false, 3),
      adamw_case(8192 * kMomentBlock, true, 3)};
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    for (const Compute compute : {Compute::fp32, Compute::bf16, Compute::fp16, Compute::fp8}) {
      cases.push_back(product_case({.compute = compute,
                                    .direction = direction,
                                    .storages = {kNf4, kFp8},
                                    .tokens = 1001,
                                    .in = 1024,
                                    .outs = {512, 256, 256}}));
      cases.push_back(product_case({.compute = compute,
                                    .direction = direction,
                                    .storages = {kFp8},
                                    .in = 1024,
                                    .outs = {384, 384},
                                    .counts = {300, 0, 1, 129, 64, 0, 500, 7}}));
    }
  }
  for (const at::ScalarType operands : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const int64_t window : {0, 200}) {
      cases.push_back(attention_case(
          {.operands = operands, .lengths = {1500, 3, 513}, .heads = 8, .head_dim = 128, .window = window}));
    }
  }
  return cases;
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
