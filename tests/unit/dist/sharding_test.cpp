#include <gmock/gmock.h>

#include <cstdlib>
#include <random>
#include <set>
#include <span>

#include "dist/sharded_buffers.h"

namespace upcast::dist {
namespace {

using testing::ElementsAre;

// Never 0xFF, the poison, nor 0xEE, the mark of a gather under way.
std::byte byte_of(int buffer, int64_t offset) {
  return static_cast<std::byte>((offset * 13 + offset / 200 + buffer * 31) % 200);
}

std::span<std::byte> span_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

void read_buffer(int buffer, int64_t offset, const at::Tensor& out) {
  for (std::byte& byte : span_of(out)) byte = byte_of(buffer, offset++);
}

bool holds(const at::Tensor& tensor, int buffer) {
  int64_t offset = 0;
  return std::ranges::all_of(span_of(tensor),
                             [&](std::byte byte) { return byte == byte_of(buffer, offset++); });
}

// One member of a simulated group, as unkind as a real backend may be: a gather spoils its target when it
// starts, and delivers only in wait(). Buffer b has the size 1000 * (b + 1), by which a gather is recognised.
class RecordingCommunicator final : public Communicator {
 public:
  RecordingCommunicator(int rank, int size) : rank_(rank), size_(size) {}

  static std::vector<int64_t> sizes() { return {1000, 2000, 3000, 4000, 5000}; }
  std::vector<std::string> log;

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Pending> all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    const int buffer = static_cast<int>(all.numel() / 1000) - 1;
    const Shard shard = shard_of(sizes()[buffer], rank_, size_);
    EXPECT_EQ(mine.numel(), shard.stride);
    for (int64_t i = 0; i < shard.bytes; ++i) EXPECT_EQ(span_of(mine)[i], byte_of(buffer, shard.offset + i));
    EXPECT_TRUE(filling_.insert(all.data_ptr()).second) << "two gathers at once into one area";
    std::ranges::fill(span_of(all), std::byte{0xEE});
    log.push_back("start " + std::to_string(buffer));
    return std::make_unique<Gather>(*this, all, buffer);
  }
  std::unique_ptr<Pending> all_reduce(const at::Tensor&) override { throw std::logic_error("not expected"); }
  std::unique_ptr<Pending> all_to_all(const at::Tensor&, RowCounts, const at::Tensor&, RowCounts) override {
    throw std::logic_error("not expected");
  }
  void synchronize() override { log.emplace_back("synchronize"); }

 private:
  struct Gather final : Pending {
    Gather(RecordingCommunicator& owner, at::Tensor target, int index)
        : group(owner), all(std::move(target)), buffer(index) {}
    void wait() override {
      read_buffer(buffer, 0, all);
      group.filling_.erase(all.data_ptr());
      group.log.push_back("wait " + std::to_string(buffer));
    }
    RecordingCommunicator& group;
    at::Tensor all;
    int buffer;
  };

  int rank_;
  int size_;
  std::set<void*> filling_;
};

ShardedBuffers make_buffers(RecordingCommunicator& group, bool poison = false) {
  setenv("UPCAST_POISON_BUFFERS", poison ? "1" : "0", 1);
  return {group, at::kCPU, place_units(RecordingCommunicator::sizes(), group.size()), read_buffer};
}

TEST(Shards, TileAnyBufferEvenly) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto bytes = static_cast<int64_t>(random() % (uint64_t{1} << (random() % 42)));
    const int ranks = static_cast<int>(1 + random() % (trial % 2 == 0 ? 8 : 600));
    int64_t covered = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const Shard shard = shard_of(bytes, rank, ranks);
      ASSERT_EQ(shard.offset, covered);
      ASSERT_TRUE(shard.bytes == 0 || shard.offset == rank * shard.stride);
      ASSERT_TRUE(0 <= shard.bytes && shard.bytes <= shard.stride);
      ASSERT_EQ(shard.stride % 64, 0);
      ASSERT_LE(shard.stride, bytes / ranks + 64);
      covered += shard.bytes;
    }
    ASSERT_EQ(covered, bytes);
  }
}

TEST(ShardedBuffers, ReadEachByteOnOneRankOnly) {
  for (const int ranks : {1, 2, 3, 7, 100}) {
    const std::vector<int64_t> sizes{5000, 1, 0, 777};
    std::vector<std::vector<int>> reads(sizes.begin(), sizes.end());
    for (int rank = 0; rank < ranks; ++rank) {
      RecordingCommunicator group(rank, ranks);
      const ShardedBuffers buffers(group, at::kCPU, place_units(sizes, ranks),
                                   [&](int buffer, int64_t offset, const at::Tensor& out) {
                                     for (int64_t i = 0; i < out.numel(); ++i) ++reads[buffer].at(offset + i);
                                   });
      const int64_t areas = ranks == 1 ? 0 : 2 * (5000 + 64 * ranks);
      EXPECT_LE(buffers.allocated_bytes(), 5778 / ranks + 3 * 64 + areas);
      EXPECT_TRUE(group.log.empty());
    }
    for (const std::vector<int>& counts : reads) EXPECT_THAT(counts, testing::Each(1));
  }
}

TEST(ShardedBuffers, PrefetchAndKeepWhatTheTurnAroundNeeds) {
  RecordingCommunicator group(1, 3);
  ShardedBuffers buffers = make_buffers(group);
  buffers.acquire(0, 1);
  EXPECT_THAT(group.log, ElementsAre("start 0", "start 1", "wait 0"));
  buffers.acquire(1, 2);
  buffers.acquire(2, 2);
  group.log.clear();
  buffers.acquire(2, 1);
  EXPECT_TRUE(group.log.empty());
  buffers.acquire(1, 0);
  buffers.acquire(0, std::nullopt);
  EXPECT_THAT(group.log, ElementsAre("start 0", "wait 0"));
  EXPECT_EQ(buffers.gathered_bytes(), 1000 + 2000 + 3000 + 1000);
}

TEST(ShardedBuffers, KeepOneOrderOnAllRanksAndNeverRefillALentArea) {
  for (int seed = 0; seed < 40; ++seed) {
    const int ranks = 2 + seed % 5;
    std::vector<std::string> first_log;
    for (int rank = 0; rank < ranks; ++rank) {
      RecordingCommunicator group(rank, ranks);
      ShardedBuffers buffers = make_buffers(group, seed % 2 == 1);
      std::mt19937 random(seed);
      const auto pick = [&] { return static_cast<int>(random() % 5); };
      std::optional<int> next;
      for (int step = 0; step < 30; ++step) {
        const int buffer = next && random() % 3 != 0 ? *next : pick();
        next = random() % 4 == 0 ? std::nullopt : std::optional(pick());
        const at::Tensor whole = buffers.acquire(buffer, next);
        ASSERT_EQ(whole.numel(), RecordingCommunicator::sizes()[buffer]);
        ASSERT_EQ(reinterpret_cast<uintptr_t>(whole.data_ptr()) % 64, 0);
        ASSERT_TRUE(holds(whole, buffer)) << "seed " << seed << ", step " << step;
      }
      if (rank == 0) first_log = group.log;
      ASSERT_EQ(group.log, first_log);
    }
  }
}

TEST(ShardedBuffers, PoisonAReleasedAreaWhenAsked) {
  RecordingCommunicator group(0, 2);
  ShardedBuffers buffers = make_buffers(group, true);
  const at::Tensor released = buffers.acquire(0, 1);
  buffers.acquire(1, std::nullopt);
  EXPECT_TRUE(released.view(at::kBFloat16).isnan().all().item<bool>());
  EXPECT_TRUE(holds(buffers.acquire(0, std::nullopt), 0));
  EXPECT_EQ(buffers.gathered_bytes(), 1000 + 2000 + 1000);
}

// Of five units on three ranks, 1 and the largest are resident.
std::vector<PlacedUnit> mixed_units() {
  std::vector<PlacedUnit> units = place_units(RecordingCommunicator::sizes(), 3);
  units[1].placement = units[4].placement = UnitPlacement::resident;
  return units;
}

TEST(ShardedBuffers, KeepAResidentUnitWholeAndPrefetchPastIt) {
  for (const char* poison : {"0", "1"}) {
    setenv("UPCAST_POISON_BUFFERS", poison, 1);
    RecordingCommunicator group(1, 3);
    ShardedBuffers buffers(group, at::kCPU, mixed_units(), read_buffer);
    EXPECT_TRUE(holds(buffers.acquire(0, 1), 0));
    EXPECT_TRUE(holds(buffers.acquire(1, 2), 1));
    EXPECT_THAT(group.log, ElementsAre("start 0", "wait 0", "start 2"));
    EXPECT_TRUE(holds(buffers.acquire(2, 4), 2));
    const at::Tensor whole = buffers.acquire(4, std::nullopt);
    EXPECT_TRUE(whole.numel() == 5000 && holds(whole, 4));
    EXPECT_EQ(buffers.gathered_bytes(), 1000 + 3000);

    const HeldBytes planned = held_bytes(mixed_units(), 3);
    EXPECT_EQ(planned.held, 384 + 2048 + 1024 + 1344 + 5056);
    EXPECT_EQ(planned.areas, 2 * 3 * 1344);
    EXPECT_EQ(buffers.allocated_bytes(), planned.held + planned.areas);
  }
}

TEST(GatherCache, PlansAWalkUpAndDown) {
  const std::vector<int> order{0, 1, 2, 3, 4, 4, 4, 3, 2, 1};
  const std::vector<int64_t> sizes = RecordingCommunicator::sizes();
  EXPECT_EQ(bytes_to_gather(place_units(sizes, 3), order), 15000 + 3000 + 2000);
  EXPECT_EQ(bytes_to_gather(mixed_units(), order), 1000 + 3000 + 4000);
  EXPECT_EQ(bytes_to_gather(place_units(sizes, 1), order), 0);
}

TEST(TrainableState, IsHeldWholeOrTiledByItsOwners) {
  for (const int ranks : {1, 3, 4}) {
    int64_t covered = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const Range owned = held_range(place_state(true, ranks), 1000, rank, ranks);
      EXPECT_EQ(owned.first, covered);
      EXPECT_LE(owned.size, (1000 + ranks - 1) / ranks);
      covered += owned.size;
      EXPECT_EQ(held_range(place_state(false, ranks), 1000, rank, ranks).size, 1000);
    }
    EXPECT_EQ(covered, 1000);
  }
}

TEST(ShardedBuffers, NeverGatherInAGroupOfOne) {
  RecordingCommunicator group(0, 1);
  ShardedBuffers buffers = make_buffers(group);
  EXPECT_TRUE(holds(buffers.acquire(3, 4), 3));
  EXPECT_TRUE(group.log.empty());
  EXPECT_THROW(buffers.acquire(0, 5), std::out_of_range);
}

}  // namespace
}  // namespace upcast::dist
