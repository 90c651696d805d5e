#include "src/data/example_order.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace upcast {
namespace {

using testing::ElementsAre;

struct Mixture {
  std::vector<SourceShare> sources;
  std::vector<size_t> source_of;  // each example

  explicit Mixture(std::mt19937_64& random) : sources(2 + random() % 6) {
    double total = 0;
    for (size_t index = 0; index < sources.size(); ++index) {
      sources[index] = {static_cast<int64_t>(1 + random() % 30),
                        static_cast<double>(1 + random() % (index % 2 ? 3 : 50))};
      total += sources[index].share;
      source_of.insert(source_of.end(), sources[index].examples, index);
    }
    for (SourceShare& source : sources) source.share /= total;
  }
  ExampleOrder order(Order order, const Position& start = {}) const {
    return {std::ssize(source_of), order, start, sources};
  }
};

TEST(Mixture, EveryStretchFollowsTheShares) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Mixture mixture(random);
    const auto count = static_cast<int64_t>(1 + random() % 300);
    std::vector<int64_t> drawn(mixture.sources.size());
    for (const int64_t example :
         mixture.order({true, random()}).next(static_cast<int64_t>(random() % 10'000'000'000), count))
      ++drawn[mixture.source_of.at(example)];
    for (size_t source = 0; source < drawn.size(); ++source) {
      const double share = mixture.sources[source].share;
      ASSERT_NEAR(drawn[source], share * count, 1 + share * drawn.size());
    }
  }
}

TEST(Mixture, AStretchIsTheSameHoweverItIsReached) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const ExampleOrder order = Mixture(random).order({true, random()});
    const ExampleIndices all = order.next(0, 400);
    const auto first = static_cast<int64_t>(random() % 400);
    ASSERT_EQ(order.next(first, 400 - first), ExampleIndices(all.begin() + first, all.end()));
  }
}

TEST(Mixture, ASourceRepeatsNothingBeforeItHasGivenAllWhateverChangesOnTheWay) {
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    Mixture mixture(random);
    std::vector<int64_t> seen(mixture.source_of.size());
    Position position;
    for (int change = 0; change < 20; ++change) {
      const ExampleOrder order = mixture.order({random() % 4 > 0, random()}, position);
      const auto count = static_cast<int64_t>(random() % 25);
      for (const int64_t example : order.next(0, count)) {
        for (size_t other = 0; other < seen.size(); ++other)
          ASSERT_TRUE(mixture.source_of[other] != mixture.source_of[example] || seen[other] >= seen[example]);
        ++seen[example];
      }
      position = order.position_after(count, 0);
      std::swap(mixture.sources[0].share, mixture.sources[1].share);
    }
  }
}

// A checkpoint holds no order, so another one would make resumed runs repeat and skip examples.
TEST(Mixture, TheOrderNeverChanges) {
  const std::vector<SourceShare> sources = {{4, 0.75}, {4, 0.25}};
  EXPECT_THAT(ExampleOrder(8, {}, {}, sources).next(0, 10), ElementsAre(0, 1, 2, 4, 3, 0, 1, 5, 2, 3));
  EXPECT_THAT(ExampleOrder(8, {true, 7}, {}, sources).next(0, 10), ElementsAre(1, 2, 0, 5, 3, 3, 0, 6, 1, 2));
}

}  // namespace
}  // namespace upcast
