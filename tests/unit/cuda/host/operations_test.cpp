// cuda_kernels() on a pretend GPU: its results against the reference, and the route that it takes.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "kernels/checks/cases.h"
#include "tests/unit/cuda/simulator/pretend_gpu.h"
#include "tests/unit/cuda/simulator/simt.h"
#include "tests/unit/kernels/cases/cuda_cases.h"

namespace upcast::kernels::checks {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

void pretend(int capability) {
  simt::pretend_gpu() = {.capability = capability};
}

class OnHopper : public testing::TestWithParam<std::string> {};
class OnTuring : public testing::TestWithParam<std::string> {};

TEST_P(OnHopper, MatchesTheReference) {
  pretend(90);
  EXPECT_THAT(failures(cuda_cases(), GetParam(), at::kCPU, 90), IsEmpty());
}

// Minutes on the simulator, so it is for changes to those cases: --gtest_also_run_disabled_tests.
TEST_P(OnHopper, DISABLED_MatchesTheReferenceAtModelSizes) {
  pretend(90);
  EXPECT_THAT(failures(model_sized_cases(), GetParam(), at::kCPU, 90), IsEmpty());
}

TEST_P(OnTuring, MatchesTheReference) {
  pretend(75);
  EXPECT_THAT(failures(cuda_cases(), GetParam(), at::kCPU, 75), IsEmpty());
}

const auto kOwnName = [](const testing::TestParamInfo<std::string>& operation) { return operation.param; };
INSTANTIATE_TEST_SUITE_P(All, OnHopper, testing::ValuesIn(kOperations), kOwnName);
INSTANTIATE_TEST_SUITE_P(ThoseThatDiffer, OnTuring, testing::Values("attention", "experts"), kOwnName);

TEST(Cases, AllBelongToAnOperationThatIsRun) {
  for (const Case& test : cuda_cases()) EXPECT_THAT(kOperations, testing::Contains(test.operation));
}

TEST(Refusal, Fp8BeforeAdaNamesTheRemedy) {
  pretend(86);
  EXPECT_THAT([] { product_case({.compute = Compute::fp8}).run(cuda_kernels(), at::kCPU); },
              ThrowsMessage<c10::Error>(AllOf(HasSubstr("has 8.6"), HasSubstr("precision.compute"))));
}

TEST(Refusal, AWrongTensorNeverReachesAKernel) {
  const auto activate = [](const at::Tensor& x) {
    return [x] { cuda_kernels().activation_forward(x, Activation::relu, false, 0); };
  };
  const at::Tensor x = at::ones({4, 8});
  EXPECT_THAT(activate(x.t()), ThrowsMessage<c10::Error>(HasSubstr("strides [1, 8]")));
  EXPECT_THAT(activate(x.to(at::kHalf)), ThrowsMessage<c10::Error>(HasSubstr("fp32 or bf16")));
  EXPECT_THAT(activate(x.to(at::kMeta)), ThrowsMessage<c10::Error>(HasSubstr("a tensor on meta")));
}

// Two tokens that lie more than 2^32 values apart, in an address range with only their pages usable.
TEST(Indexing, Has64Bits) {
  constexpr int64_t kStride = (int64_t{1} << 32) + (1 << 16);
  constexpr size_t kBytes = 2 * kStride + 4096;
  auto* memory = static_cast<char*>(mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(memory, MAP_FAILED);
  for (char* token : {memory, memory + 2 * kStride})
    ASSERT_EQ(mprotect(token, 4096, PROT_READ | PROT_WRITE), 0);

  const at::Tensor near = at::rand({2, 1, 32}).to(at::kBFloat16);
  const at::Tensor far = at::from_blob(memory, near.sizes(), {kStride, 32, 1}, at::kBFloat16).copy_(near);
  const Rotation rotation{.cos = at::rand({2, 16}), .sin = at::rand({2, 16})};
  const std::array parts{Matrix::dense(at::rand({16, 32}))};
  pretend(90);
  const auto result = [&](const at::Tensor& x) {
    cuda_kernels().rope_forward(x, x, rotation);
    Context context;
    return cuda_kernels().frozen_product(context, x.squeeze(1), parts, Direction::forward, Compute::fp8, {});
  };
  EXPECT_TRUE(result(far).equal(result(near)));
  munmap(memory, kBytes);
}

}  // namespace
}  // namespace upcast::kernels::checks
