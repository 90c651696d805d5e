// The simulator must catch the mistakes that it is there to catch.
#include "tests/unit/cuda/simulator/simt.h"

#include <gmock/gmock.h>

#include <vector>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/optimizer_args.h"
#include "kernels/cuda/scaling_args.h"

namespace upcast::kernels::cuda {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Simulator, ReducesAcrossLanesAndWarps) {
  std::vector<float> totals(size_t{2} * 96);
  simt::run_grid(
      2, 96, [&] { totals[global_thread()] = reduce_block(static_cast<float>(threadIdx.x), Add{}, 0.0F); });
  EXPECT_THAT(totals, Each(95 * 96 / 2));
}

TEST(Simulator, AMissingBarrierReadsStaleValuesInEitherOrder) {
  for (const bool barrier : {true, true, false, false}) {
    std::vector<int> shared(64, 0);
    int stale = 0;
    simt::run_grid(1, 64, [&] {
      shared[threadIdx.x] = 1;
      if (barrier) __syncthreads();
      stale += 1 - shared[63 - threadIdx.x];
    });
    EXPECT_EQ(stale, barrier ? 0 : 32);
  }
}

TEST(Simulator, ReportsDivergence) {
  const auto with_half = [](void (*wait)()) {
    return [wait] {
      simt::run_grid(1, 64, [&] {
        if (threadIdx.x % 2 == 0) wait();
      });
    };
  };
  EXPECT_THAT(with_half(__syncthreads),
              ThrowsMessage<std::logic_error>(HasSubstr("32 threads reached a barrier")));
  EXPECT_THAT(with_half([] { __shfl_xor_sync(kAllLanes, 1, 1); }),
              ThrowsMessage<std::logic_error>(HasSubstr("16 lanes of a warp reached a shuffle")));
}

TEST(Simulator, ARefusedLaunchNamesTheKernelAndTheRemedy) {
  const auto too_many_threads = [] { enqueue<AdamArgs>("example", [](AdamArgs) {}, 1, 2048, {}); };
  EXPECT_THAT(too_many_threads, ThrowsMessage<std::runtime_error>(AllOf(HasSubstr("example did not start"),
                                                                        HasSubstr("kernels=reference"))));
}

TEST(SimulatorDeathTest, AKernelThatOverrunsItsBufferIsStopped) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  std::vector<float> values(20);
  const float scale = 2;
  EXPECT_DEATH(launch(ScaleRowsArgs{.values = values.data(), .scales = &scale, .rows = 1, .cols = 21}),
               "heap-buffer-overflow");
}

}  // namespace
}  // namespace upcast::kernels::cuda
