// What depends on the order and timing of reports. tests/faults/test_watchdog.py ends real jobs.
#include <gmock/gmock.h>

#include "dist/watchdog_judge.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;
using testing::StartsWith;
using Kind = Pulse::Kind;

class Judging : public testing::Test {
 protected:
  static constexpr int kRanks = 256;

  // Empty without a verdict.
  std::string verdict(Duration now) {
    const std::optional<Verdict> found = judge.decide(job, now, 10s);
    if (const auto number = judge.take_roll_call()) rolls.push_back(*number);
    return found ? found->text : "";
  }

  // Each has made one step of progress. All but `behind` wait in their fifth collective.
  void answer(int first, int end, int behind = -1, uint64_t progress = 1) {
    for (int rank = first; rank < end; ++rank) {
      const Digest own{.progress = progress, .started = rank == behind ? 4U : 5U};
      judge.hear(
          {rank, {.kind = Kind::answer, .value = rolls.at(rolls.size() - 1), .own = own, .finished = 4}}, {});
    }
  }

  void report_silent(int rank, Duration now) {
    judge.hear({1, {.kind = Kind::silence, .value = rank}, "step 3"}, now);
  }

  std::vector<std::string> hosts = std::vector<std::string>(kRanks, "node");
  Judge judge{hosts};
  Digest job{.progress = kRanks, .started = 5, .waiting = true};
  std::vector<int> rolls;
};

TEST_F(Judging, AStallCostsOneRollCallAndNamesTheRankBehind) {
  for (const auto now : {0s, 9s}) EXPECT_EQ(verdict(now), "");
  EXPECT_EQ(rolls.size(), 0);
  EXPECT_EQ(verdict(10s), "");
  answer(0, kRanks - 1, 200);
  EXPECT_EQ(verdict(15s), "");
  answer(kRanks - 1, kRanks);
  EXPECT_THAT(verdict(16s), StartsWith("rank 200 on node (starting) has made no progress for 10 s"));
  EXPECT_EQ(rolls.size(), 1);
}

TEST_F(Judging, RanksThatAllWaitBlameTheDevices) {
  verdict(0s);
  verdict(10s);
  answer(0, kRanks);
  EXPECT_THAT(verdict(10s), StartsWith("rank 0 on node (starting) and every other rank have waited"));
}

TEST_F(Judging, ProgressThatTheTreeHasNotYetBroughtIsNoStall) {
  verdict(0s);
  verdict(10s);
  answer(0, kRanks - 1);
  answer(kRanks - 1, kRanks, -1, 2);
  EXPECT_EQ(verdict(10s), "");
  ++job.progress;
  for (const auto now : {11s, 20s, 21s}) EXPECT_EQ(verdict(now), "");
  EXPECT_EQ(rolls.size(), 2);
}

TEST_F(Judging, LongWorkIsNoStall) {
  job.long_work = true;
  for (const auto now : {0s, 3600s}) EXPECT_EQ(verdict(now), "");
  EXPECT_EQ(rolls.size(), 0);
}

TEST_F(Judging, ALostHostIsNamedByItsLowestRankAndCounted) {
  report_silent(15, 10s);
  EXPECT_EQ(verdict(10s), "");
  answer(0, 8);
  answer(16, kRanks);
  report_silent(8, 10100ms);
  EXPECT_EQ(verdict(11s), "");
  EXPECT_THAT(
      verdict(12s),
      StartsWith("rank 8 on node (step 3) has been silent for 10 s (parallel.timeout), like 7 more."));
}

TEST_F(Judging, ABrokenLinkEndsTheJobThoughBothEndsAnswer) {
  report_silent(70, 10s);
  verdict(10s);
  answer(0, kRanks);
  EXPECT_THAT(verdict(10s),
              StartsWith("rank 70 on node (step 3) has been silent for 10 s (parallel.timeout)."));
}

}  // namespace
}  // namespace upcast::dist
