#include "src/data/batch_plan.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

namespace upcast {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAreArray;

BatchPlan plan_of(int64_t examples, int64_t batch_size, Order order, const Position& start = {}) {
  return {{examples, order, start}, {batch_size}};
}

ExampleIndices epoch_order(const BatchPlan& plan, double epoch) {
  ExampleIndices order;
  for (int64_t step = plan.last_step(epoch) + 1; step <= plan.last_step(epoch + 1); ++step)
    std::ranges::copy(plan.batch(step), std::back_inserter(order));
  return order;
}

ExampleIndices first_indices(int64_t count) {
  ExampleIndices indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

int64_t tokens_of(const ExampleIndices& examples, const std::vector<int32_t>& counts) {
  int64_t total = 0;
  for (const int64_t index : examples) total += counts[index];
  return total;
}

ExampleIndices joined(const std::vector<ExampleIndices>& parts) {
  ExampleIndices all;
  for (const ExampleIndices& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

std::vector<int32_t> random_counts(std::mt19937_64& random) {
  std::vector<int32_t> counts(1 + random() % 40);
  for (int32_t& count : counts) count = static_cast<int32_t>(1 + random() % (random() % 4 ? 30 : 500));
  return counts;
}

TEST(BatchPlan, FileOrderEndsEachEpochWithAShortBatch) {
  const BatchPlan plan = plan_of(7, 3, {false, 5});
  EXPECT_EQ(plan.last_step(1), 3);
  EXPECT_THAT(plan.batch(2), ElementsAre(3, 4, 5));
  EXPECT_THAT(plan.batch(3), ElementsAre(6));
  EXPECT_THAT(plan.batch(4), ElementsAre(0, 1, 2));
}

TEST(BatchPlan, EveryEpochUsesEveryExampleOnceInAnOrderThatIgnoresTheBatchSize) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto examples = static_cast<int64_t>(1 + random() % (trial % 2 ? 20 : 1500));
    const uint64_t seed = random();
    const auto epoch = static_cast<double>(random() % 5);
    ExampleIndices order = epoch_order(plan_of(examples, 1 + trial % 33, {true, seed}), epoch);
    ASSERT_EQ(order, epoch_order(plan_of(examples, 7, {true, seed}), epoch));
    std::ranges::sort(order);
    ASSERT_EQ(order, first_indices(examples));
  }
}

TEST(BatchPlan, EachExampleIsSeenOnceAnEpochWhateverChangesOnTheWay) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const auto examples = static_cast<int64_t>(1 + random() % 60);
    ExampleIndices seen;
    Position position;
    while (position.data.epoch < 3) {
      const BatchPlan plan =
          plan_of(examples, static_cast<int64_t>(1 + random() % 9), {random() % 2 == 0, random()}, position);
      const int64_t stop = std::min(plan.last_step(3), position.step + static_cast<int64_t>(random() % 8));
      for (int64_t step = position.step + 1; step <= stop; ++step)
        std::ranges::copy(plan.batch(step), std::back_inserter(seen));
      position = plan.position_after(stop);
    }
    ASSERT_EQ(std::ssize(seen), 3 * examples);
    for (int64_t epoch = 0; epoch < 3; ++epoch) {
      ExampleIndices order(seen.begin() + epoch * examples, seen.begin() + (epoch + 1) * examples);
      std::ranges::sort(order);
      ASSERT_EQ(order, first_indices(examples));
    }
  }
}

TEST(BatchPlan, AFractionOfAnEpochIsCountedInExamples) {
  EXPECT_EQ(plan_of(10, 4, {}).last_step(1.5), 5);
  const BatchPlan halved = plan_of(100, 5, {}, {.step = 2, .data = {.offset = 20}});
  EXPECT_EQ(halved.last_step(0.5), 2 + 6);
  EXPECT_EQ(halved.last_step(0.1), 2);
  EXPECT_EQ(halved.last_step(1.5), 2 + 16 + 10);
}

TEST(BatchPlan, ABatchInTokensIsAsFullAsTheOrderAllows) {
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const std::vector<int32_t> counts = random_counts(random);
    const auto most = static_cast<int64_t>(1 + random() % 200);
    const Order order{true, random()};
    const BatchPlan plan({std::ssize(counts), order}, {most, /*in_tokens=*/true}, counts);
    for (const double epoch : {0, 1, 2})
      ASSERT_EQ(epoch_order(plan, epoch), epoch_order(plan_of(std::ssize(counts), 5, order), epoch));
    for (int64_t step = 1; step <= plan.last_step(3); ++step) {
      const ExampleIndices batch = plan.batch(step);
      ASSERT_TRUE(tokens_of(batch, counts) <= most || batch.size() == 1);
      const Position reached = plan.position_after(step);
      ASSERT_TRUE(reached.data.offset == 0 ||
                  tokens_of(batch, counts) + counts[plan.batch(step + 1)[0]] > most);
      const BatchPlan rest({std::ssize(counts), order, reached}, {most, /*in_tokens=*/true}, counts);
      ASSERT_EQ(rest.batch(step + 2), plan.batch(step + 2));
      ASSERT_EQ(rest.last_step(3.5), plan.last_step(3.5));
    }
  }
}

TEST(BatchPlan, SeedsAndEpochsGiveOtherOrders) {
  const BatchPlan plan = plan_of(50, 8, {true, 0});
  const BatchPlan next_seed = plan_of(50, 8, {true, 1});
  EXPECT_NE(epoch_order(plan, 0), first_indices(50));
  EXPECT_NE(epoch_order(plan, 0), epoch_order(plan, 1));
  EXPECT_NE(epoch_order(plan, 0), epoch_order(next_seed, 0));
  EXPECT_NE(epoch_order(plan, 1), epoch_order(next_seed, 0));
}

// A checkpoint holds a step and no order, so another order would make resumed runs repeat and skip examples.
TEST(BatchPlan, TheOrderNeverChanges) {
  EXPECT_THAT(plan_of(10, 10, {true, 0}).batch(1), ElementsAre(9, 4, 5, 3, 0, 8, 2, 6, 1, 7));
  EXPECT_THAT(plan_of(5'000'000'000, 3, {true, 42}).batch(2'000'000'000),
              ElementsAre(1288440834, 1774420, 3586318428));
}

TEST(BatchPlan, EveryOrderOfASmallSetIsAboutAsLikely) {
  constexpr int kSeeds = 12000;
  std::map<ExampleIndices, int> seen;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) ++seen[plan_of(4, 4, {true, seed}).batch(1)];
  ASSERT_EQ(seen.size(), 24);
  const double expected = kSeeds / 24.0;
  double chi_squared = 0;
  for (const auto& [order, count] : seen) chi_squared += std::pow(count - expected, 2) / expected;
  EXPECT_LT(chi_squared, 49.7);  // p = 0.001 at 23 degrees of freedom
}

TEST(DealToRanks, SharesPartitionTheBatchAndDifferByAtMostOneExample) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<int32_t> counts = random_counts(random);
    const ExampleIndices batch =
        plan_of(std::ssize(counts), 24, {true, static_cast<uint64_t>(trial)}).batch(1);
    const int ranks = 1 + trial % 9;
    const std::vector<ExampleIndices> shares = deal_to_ranks(batch, counts, ranks);

    ASSERT_EQ(std::ssize(shares), ranks);
    ASSERT_THAT(joined(shares), UnorderedElementsAreArray(batch));
    const auto empty = std::ranges::count_if(shares, [](const auto& share) { return share.empty(); });
    ASSERT_EQ(empty, std::max<int64_t>(ranks - std::ssize(batch), 0));
    std::vector<int64_t> loads;
    loads.reserve(shares.size());
    for (const ExampleIndices& share : shares) loads.push_back(tokens_of(share, counts));
    ASSERT_LE(std::ranges::max(loads) - std::ranges::min(loads), std::ranges::max(counts));
  }
}

TEST(DealToRanks, BalancesTokensNotExamples) {
  const std::vector<int32_t> counts = {10, 10, 30, 10};
  EXPECT_THAT(deal_to_ranks(first_indices(4), counts, 2), ElementsAre(ElementsAre(2), ElementsAre(0, 1, 3)));
}

TEST(CutMicroBatches, OnlyALoneExamplePassesTheBudgetAndNoTwoPartsCouldBeJoined) {
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<int32_t> counts = random_counts(random);
    const ExampleIndices share = first_indices(std::ssize(counts));
    const auto budget = static_cast<int64_t>(1 + random() % 400);
    const std::vector<ExampleIndices> parts = cut_micro_batches(share, counts, budget);

    ASSERT_THAT(joined(parts), UnorderedElementsAreArray(share));
    for (size_t part = 0; part < parts.size(); ++part) {
      const int64_t tokens = tokens_of(parts[part], counts);
      ASSERT_TRUE(parts[part].size() == 1 || (tokens > 0 && tokens <= budget));
      for (size_t other = 0; other < part; ++other)
        ASSERT_GT(tokens + tokens_of(parts[other], counts), budget);
    }
  }
}

TEST(CutRounds, KeepsToTheTokensAndToTheNumberOfMicroBatches) {
  const std::vector<int32_t> counts(5, 10);
  const auto sizes = [&](int64_t tokens, int64_t most) {
    std::vector<size_t> result;
    for (const Round& round : cut_rounds(first_indices(5), counts, 10, tokens, most))
      result.push_back(round.size());
    return result;
  };
  EXPECT_THAT(sizes(0, 0), ElementsAre(1, 1, 1, 1, 1));
  EXPECT_THAT(sizes(39, 0), ElementsAre(3, 2));
  EXPECT_THAT(sizes(39, 2), ElementsAre(2, 2, 1));
}

TEST(CutMicroBatches, AnEmptyShareHasNone) {
  EXPECT_TRUE(cut_micro_batches({}, {}, 16).empty());
}

}  // namespace
}  // namespace upcast
