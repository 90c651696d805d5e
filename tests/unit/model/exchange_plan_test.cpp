#include "src/model/layers/exchange_plan.h"

#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "src/model/expert_group.h"

namespace upcast {
namespace {

using Counts = std::vector<std::vector<int32_t>>;  // rows, by sender and expert

// Some senders have nothing, and some experts are far more popular than the rest.
Counts random_counts(std::mt19937& random, int ranks, int experts) {
  Counts counts(ranks, std::vector<int32_t>(experts));
  const size_t popular = 1 + random() % experts;
  for (std::vector<int32_t>& own : counts) {
    for (size_t rows = random() % 3 == 0 ? 0 : random() % 20; rows > 0; --rows) ++own[random() % popular];
  }
  return counts;
}

at::Tensor ends_of(const Counts& counts) {
  std::vector<int32_t> ends;
  for (const std::vector<int32_t>& own : counts)
    std::partial_sum(own.begin(), own.end(), std::back_inserter(ends));
  return at::tensor(ends).view({std::ssize(counts), -1});
}

// Each arriving row must be sorted into the run of the expert that it was sent to.
void expect_sorted(const Wave& wave, const Counts& counts, dist::Range own) {
  std::vector<int64_t> expert_at(wave.rows(), -1);
  int64_t row = 0;
  for (size_t sender = 0; sender < counts.size(); ++sender) {
    for (int64_t expert = 0; wave.incoming[sender] > 0 && expert < own.size; ++expert) {
      for (int32_t left = counts[sender][own.first + expert]; left > 0; --left)
        expert_at.at(wave.places[row++].item<int32_t>()) = expert;
    }
  }
  ASSERT_EQ(row, wave.rows());
  for (int64_t place = 0; place < row; ++place)
    EXPECT_EQ(expert_at[place], wave.ends.le(place).sum().item<int64_t>());
}

TEST(ExchangePlan, EveryRowArrivesOnceAndNoWaveIsTooLarge) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  int with_several_waves = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const auto ranks = static_cast<int>(2 + random() % 7);
    const auto experts = static_cast<int>(1 + random() % 12);
    const Counts counts = random_counts(random, ranks, experts);
    const at::Tensor ends = ends_of(counts);
    std::vector<std::vector<Wave>> plans(ranks);
    for (int rank = 0; rank < ranks; ++rank) plans[rank] = plan_waves(ends, {rank, ranks}, /*usual_rows=*/4);
    with_several_waves += plans.front().size() > 1 ? 1 : 0;

    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_EQ(plans[rank].size(), plans.front().size());
      EXPECT_EQ(std::ranges::count(plans[rank], true, &Wave::sends), 1);
      int64_t sent = 0;
      for (size_t index = 0; index < plans[rank].size(); ++index) {
        const Wave& wave = plans[rank][index];
        EXPECT_LE(wave.rows(), ExpertGroup::kHeadroom * std::max(4, ends.max().item<int32_t>()));
        for (int other = 0; other < ranks; ++other)
          EXPECT_EQ(wave.incoming[other], plans[other][index].outgoing[rank]);
        sent += std::reduce(wave.outgoing.begin(), wave.outgoing.end());
        expect_sorted(wave, counts, dist::Share{rank, ranks}.of(experts));
      }
      EXPECT_EQ(sent, std::reduce(counts[rank].begin(), counts[rank].end()));
    }
  }
  EXPECT_GT(with_several_waves, 10);
}

}  // namespace
}  // namespace upcast
