#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "dist/backend.h"
#include "dist/choose_device.h"
#include "dist/sharded_buffers.h"
#include "tests/unit/dist/ranks.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string text_of(int rank, size_t length) {
  std::string text(length, '\0');
  for (size_t i = 0; i < length; ++i) text[i] = static_cast<char>((i * 7 + rank) % 251);
  return text;
}

at::Tensor bytes_of(int rank, size_t length) {
  const std::string text = text_of(rank, length);
  const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  text.copy(static_cast<char*>(bytes.data_ptr()), length);
  return bytes.to(device);
}

// Magnitudes differ widely, so that the order of a sum shows in its bits.
at::Tensor values_of(int rank, int64_t count) {
  std::mt19937 random(rank);
  std::vector<float> values(count);
  for (float& value : values)
    value = std::ldexp(static_cast<float>(random() % 20001) - 10000, -(random() % 24));
  return at::tensor(values);
}

TEST(Job, KnowsItsPlace) {
  const char* launched = std::getenv("OMPI_COMM_WORLD_SIZE");
  EXPECT_EQ(std::to_string(job->size()), launched == nullptr ? "1" : launched);
  EXPECT_EQ(job->local_size(), job->size());
  EXPECT_EQ(job->local_rank(), job->rank());
}

TEST(Job, ExchangesStringsOfAnyLength) {
  for (const size_t length : {0, 1, 119, 120, 121, 9'000'001}) {
    EXPECT_TRUE(job->broadcast(job->rank() == 0 ? text_of(0, length) : "ignored") == text_of(0, length));
    const auto length_of = [&](int rank) { return rank == 1 ? 3 : length + rank; };
    const std::vector<std::string> all = job->all_gather(text_of(job->rank(), length_of(job->rank())));
    EXPECT_EQ(std::ssize(all), job->size());
    for (int rank = 0; rank < std::ssize(all); ++rank)
      EXPECT_TRUE(all[rank] == text_of(rank, length_of(rank)));
  }
}

TEST(Communicator, GathersInRankOrderWithinEachGroup) {
  for (const RankList& members : groups()) {
    const auto group = make_communicator(*job, device, members);
    const int size = group->size();
    EXPECT_EQ(size, std::ssize(members));
    EXPECT_EQ(members[group->rank()], job->rank());
    for (const int64_t length : {0, 1, 4099, 17'000'001}) {
      for (const bool in_place : {false, true}) {
        const at::Tensor all = at::zeros({size, length}, at::TensorOptions(at::kByte).device(device));
        const at::Tensor mine = bytes_of(job->rank(), length);
        group->all_gather(all, in_place ? all[group->rank()].copy_(mine) : mine)->wait();
        for (int member = 0; member < size; ++member) {
          EXPECT_TRUE(all[member].equal(bytes_of(members[member], length)));
        }
      }
    }
  }
}

TEST(Communicator, GathersPartsBeyondTwoGibibytes) {
  const int64_t count = (int64_t{1} << 28) + 1001;
  const at::Tensor all = at::empty({job->size(), count}, at::TensorOptions(at::kLong).device(device));
  // Only the marked pages are touched, so the sender's half costs next to no memory.
  const auto marks = [&](int rank) { return all[rank].slice(0, count % 65536 - 1, count, 65536); };
  const auto expected = [&](int rank) { return at::arange(marks(rank).numel(), all.options()) * 100 + rank; };
  marks(job->rank()).copy_(expected(job->rank()));
  make_world(*job, device)->all_gather(all, all[job->rank()])->wait();
  for (int rank = 0; rank < job->size(); ++rank) EXPECT_TRUE(marks(rank).equal(expected(rank)));
}

TEST(Communicator, GivesEveryMemberTheSameSum) {
  for (const RankList& members : groups()) {
    const auto group = make_communicator(*job, device, members);
    const int size = group->size();
    for (const int64_t count : {0, 1, 17, 1001, 4'200'003}) {
      const at::Tensor values = values_of(job->rank(), count).to(device);
      group->all_reduce(values)->wait();

      const at::Tensor in_rank_order = values_of(members[0], count);
      for (int member = 1; member < size; ++member) in_rank_order.add_(values_of(members[member], count));
      EXPECT_TRUE(device.is_cpu() ? values.equal(in_rank_order)
                                  : values.cpu().allclose(in_rank_order, 0, 1e-2));

      const at::Tensor all = at::empty({size, count}, values.options());
      group->all_gather(all, values)->wait();
      for (int member = 0; member < size; ++member) EXPECT_TRUE(all[member].equal(values));
    }
  }
}

TEST(Communicator, CarriesOneRanksInfinityToAll) {
  const at::Tensor values = at::zeros({100}, device);
  if (job->rank() == job->size() - 1) values[3] = INFINITY;
  make_world(*job, device)->all_reduce(values)->wait();
  EXPECT_EQ(values[3].item<float>(), INFINITY);
}

TEST(Communicator, InterleavesGroupsAndWaitsInAnyOrder) {
  const auto everyone = make_world(*job, device);
  const MeshShape shape(job->size(), job->size() % 2 == 0 ? 2 : 1);
  const auto group = make_communicator(*job, device, shape.group(Axis::shard, job->rank()));
  std::vector<std::pair<at::Tensor, std::unique_ptr<Pending>>> calls;
  const auto communicator_of = [&](int call) -> Communicator& { return call % 3 == 0 ? *everyone : *group; };
  for (int call = 0; call < 30; ++call) {
    const at::Tensor values = at::full({5000}, call, at::TensorOptions(at::kFloat).device(device));
    calls.emplace_back(values, communicator_of(call).all_reduce(values));
    if (call % 7 == 0) job->barrier();
  }
  for (int call = 29; call >= 0; --call) {
    calls[call].second->wait();
    EXPECT_TRUE(calls[call].first.eq(call * communicator_of(call).size()).all().item<bool>());
  }
}

TEST(Communicator, MakesProgressWhileNobodyWaits) {
  const auto group = make_world(*job, device);
  const at::Tensor all = at::zeros({job->size(), 3'000'000}, at::TensorOptions(at::kByte).device(device));
  const auto pending = group->all_gather(all, bytes_of(job->rank(), all.size(1)));
  const Vitals& vitals = job->state().vitals;
  while (vitals.tensor_finished < vitals.tensor_started) std::this_thread::sleep_for(1ms);
  for (int rank = 0; rank < job->size(); ++rank) EXPECT_TRUE(all[rank].equal(bytes_of(rank, all.size(1))));
  pending->wait();
}

TEST(Communicator, CompletesACollectiveWhoseCallerIsGone) {
  const at::Tensor values = at::full({100'000}, 1.0, device);
  auto group = make_world(*job, device);
  if (job->rank() == 0) {
    std::ignore = group->all_reduce(values.clone());
    group.reset();
  } else {
    group->all_reduce(values)->wait();
    EXPECT_TRUE(values.eq(job->size()).all().item<bool>());
  }
}

TEST(Communicator, RefusesTensorsThatDoNotFit) {
  const auto group = make_world(*job, device);
  const at::Tensor values = at::zeros({6, 2}, device);
  const auto refused = [](const char* cause) {
    return ThrowsMessage<std::invalid_argument>(HasSubstr(cause));
  };
  EXPECT_THAT([&] { return group->all_reduce(values.t()); }, refused("contiguous"));
  EXPECT_THAT([&] { return group->all_reduce(values.to(at::kHalf)); }, refused("Half"));
  EXPECT_THAT([&] { return group->all_reduce(values.to(at::kMeta)); }, refused("meta"));
  EXPECT_THAT([&] { return group->all_gather(values[0], values); }, refused("do not fill"));
  EXPECT_THAT([&] { return MeshShape(job->size(), job->size() + 1); }, refused("groups of"));
  const int rank = job->rank();
  for (const RankList& members : {RankList{}, {rank, rank}, {rank, -1}, {rank, job->size()}})
    EXPECT_THAT([&] { return make_communicator(*job, device, members); }, refused("distinct ranks"));
}

TEST(ShardedBuffers, GatherWholeBuffersOnARandomWalk) {
  const std::vector<int64_t> sizes{1, 100'000, 0, 63, 2'500'001, 256};
  for (const RankList& members : groups()) {
    const auto group = make_communicator(*job, device, members);
    const int size = group->size();
    std::vector<PlacedUnit> units = place_units(sizes, size);
    units[3].placement = UnitPlacement::resident;
    ShardedBuffers buffers(*group, device, units, [&](int buffer, int64_t offset, const at::Tensor& out) {
      out.copy_(bytes_of(buffer, sizes[buffer]).narrow(0, offset, out.numel()));
    });
    std::mt19937 random(size);
    const auto pick = [&] { return static_cast<int>(random() % sizes.size()); };
    for (int step = 0, buffer = 0; step < 40; ++step) {
      const int next = pick();
      EXPECT_TRUE(buffers.acquire(buffer, next).equal(bytes_of(buffer, sizes[buffer])));
      buffer = random() % 4 == 0 ? pick() : next;
    }
  }
}

TEST(Device, RanksThatCannotSeeEachOthersGpusGetAHint) {
  EXPECT_NE(hidden_gpus_hint(1, 8).find("--gpu-bind=none"), std::string::npos);
  EXPECT_EQ(hidden_gpus_hint(8, 8) + hidden_gpus_hint(8, 2) + hidden_gpus_hint(1, 1), "");
}

TEST(Device, ReportsItsPeakMemory) {
  const at::Tensor block = at::full({8 << 20}, 1.0, device);
  EXPECT_GE(peak_memory_bytes(device), block.nbytes());
}

}  // namespace
}  // namespace upcast::dist

int main(int argc, char** argv) {
  using namespace upcast::dist;
  testing::InitGoogleMock(&argc, argv);
  Job world;
  try {
    job = &world;
    world.set_timeout(std::chrono::minutes(2));
    world.set_lockstep(true);
    const char* wanted = std::getenv("UPCAST_TEST_DEVICE");
    const bool cuda = wanted != nullptr && std::string_view(wanted) == "cuda";
    device = open_device(world, cuda ? DeviceRequest::cuda : DeviceRequest::cpu).device;
    world.finish(RUN_ALL_TESTS());
  } catch (const std::exception& error) {
    world.fail(1, error.what());
  }
}
