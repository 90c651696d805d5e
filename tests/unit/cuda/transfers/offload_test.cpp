// Offloaded inputs, on a device whose copy stream lags as far as it may.
#include "src/engine/offload.h"

#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include "tests/unit/device/host_backed_device.h"

namespace upcast {
namespace {

using host_backed::kDevice;
using testing::HasSubstr;
using testing::ThrowsMessage;

at::Tensor input_of(size_t stage, size_t lane) {
  return at::full({static_cast<int64_t>(lane) + 1, 4}, static_cast<float>(10 * stage + lane));
}

// Watches the tensors on the device that copies touch, and the host's waits.
class Offload : public testing::TestWithParam<size_t> {
 protected:
  void SetUp() override {
    host_backed::hooks().waited = [this] { ++waits_; };
    host_backed::hooks().copied = [this](const at::Tensor& from, const at::Tensor& to) {
      if (from.is_cpu()) ++fetched_;
      touched_.insert((from.is_cpu() ? to : from).storage().getWeakStorageImpl());
    };
  }
  void TearDown() override { host_backed::hooks() = {}; }

  int64_t on_device() const {
    return std::ranges::count_if(touched_, [](const auto& storage) { return !storage.expired(); });
  }

  size_t waits_ = 0;
  size_t fetched_ = 0;
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> touched_;
};

TEST_P(Offload, InputsComeBackOneAheadInBoundedMemoryWithoutAWait) {
  constexpr size_t kStages = 5;
  const size_t lanes = GetParam();
  const dist::CopyStream stream(kDevice);
  OffloadedInputs inputs(stream);
  for (size_t stage = 0; stage < kStages; ++stage) {
    for (size_t lane = 0; lane < lanes; ++lane) {
      inputs.put(stage, lane, input_of(stage, lane).to(kDevice, at::kFloat, /*non_blocking=*/true));
      EXPECT_EQ(on_device(), 1);
    }
  }

  fetched_ = 0;
  size_t taken = 0;
  for (size_t stage = kStages; stage-- > 0;) {
    for (size_t lane = 0; lane < lanes; ++lane) {
      const at::Tensor input = inputs.take(stage, lane);
      EXPECT_EQ(waits_, 0);
      EXPECT_LE(on_device(), 3);
      // The last input of forward never left.
      EXPECT_GE(fetched_ + 1, std::min(++taken + 1, kStages * lanes));
      EXPECT_TRUE(input.cpu().equal(input_of(stage, lane))) << stage << " " << lane;
      waits_ = 0;
    }
  }
  EXPECT_EQ(fetched_, kStages * lanes - 1);
  EXPECT_EQ(on_device(), 0);
}

INSTANTIATE_TEST_SUITE_P(Lanes, Offload, testing::Values(1, 3));

TEST(OffloadCutShort, LeavesNoCopyOverFreedMemory) {
  const dist::CopyStream stream(kDevice);
  OffloadedInputs(stream).put(0, 0, input_of(0, 0).to(kDevice));
  const at::Tensor later = input_of(1, 0).to(kDevice);
  EXPECT_NO_THROW(stream.await(stream.copy(input_of(0, 0), later, stream.mark())));
}

// The tests above, and whole runs, rely on these.
TEST(LaggingStream, NoticesWhatWouldRaceOnAGpu) {
  const dist::CopyStream stream(kDevice);
  const at::Tensor on_host = input_of(1, 0);
  const c10::Event too_early = stream.mark();
  const at::Tensor target = input_of(0, 0).to(kDevice);
  EXPECT_THAT([&] { stream.copy(target, on_host, too_early); },
              ThrowsMessage<c10::Error>(HasSubstr("still serves earlier work")));

  const c10::Event copied = stream.copy(target, on_host, stream.mark());
  EXPECT_TRUE(target.cpu().isnan().all().item<bool>());
  EXPECT_THAT([&] { stream.copy(target, on_host, stream.mark()); },
              ThrowsMessage<c10::Error>(HasSubstr("filled again")));
  stream.await(copied);
  EXPECT_TRUE(target.cpu().equal(on_host));

  at::Tensor freed = input_of(0, 0).to(kDevice);
  const c10::Event lost = stream.copy(on_host, freed, stream.mark());
  freed.reset();
  EXPECT_THAT([&] { stream.await(lost); }, ThrowsMessage<c10::Error>(HasSubstr("was freed")));
}

}  // namespace
}  // namespace upcast
