#include "dist/routes.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include "dist/together.h"
#include "tests/unit/dist/ranks.h"

namespace upcast::dist {
namespace {

TEST(Routes, EveryRankButTheFirstIsTheChildOfOneLowerRank) {
  for (const int size : {1, 2, 9, 10, 73, 256}) {
    const RankTree tree{size, 8};
    int next = 1;
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_LE(tree.children(rank).size(), 8);
      for (const int child : tree.children(rank)) {
        EXPECT_EQ(child, next++);
        EXPECT_EQ(tree.parent(child), rank);
      }
      EXPECT_LT(tree.parent(rank), rank);
    }
    EXPECT_EQ(next, size);
  }
}

TEST(Routes, AnAllGatherBringsEachPartOnceInFewMessages) {
  for (int size = 1; size <= 256; ++size) {
    const int member = size / 3;
    int held = 1;
    int messages = 0;
    const auto rounds = all_gather_rounds(member, size);
    for (size_t round = 0; round < rounds.size(); ++round) {
      const int held_before = held;
      for (size_t i = 0; i < rounds[round].size(); ++i, ++messages) {
        const Hop& hop = rounds[round][i];
        const Hop theirs = all_gather_rounds(hop.from, size)[round][i];
        EXPECT_EQ(theirs.to, member);
        EXPECT_EQ(theirs.parts, hop.parts);
        EXPECT_LE(hop.parts, held_before);
        EXPECT_EQ(hop.from, (member + held) % size);
        held += hop.parts;
      }
    }
    EXPECT_EQ(held, size);
    EXPECT_LE(messages, size <= 4 ? 3 : size <= 16 ? 6 : size <= 64 ? 9 : 12);
  }
}

// These are light enough for a job that needs several rounds.

TEST(Routes, CarryStringsOfEachLength) {
  for (const size_t length : {0, 31'985, 32'000, 1'100'000}) {
    // The long one comes from one rank only.
    const auto text_of = [&](int rank) {
      std::string text(rank > 0 && length > 32'000 ? 0 : length + rank, '\0');
      for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>((i + rank) % 251);
      return text;
    };
    std::vector<std::string> all(job->size());
    for (int rank = 0; rank < job->size(); ++rank) all[rank] = text_of(rank);
    const std::string& mine = all[job->rank()];
    EXPECT_TRUE(job->broadcast(mine) == all[0]);
    EXPECT_TRUE(job->all_gather(mine) == all);
    EXPECT_TRUE(job->all_gather_on_host(mine) == all);
    EXPECT_TRUE(gather_on_rank_zero(*job, mine) == (job->rank() == 0 ? all : std::vector<std::string>()));
  }
}

TEST(Routes, CarryTensorsOfEachLength) {
  for (const RankList& members : groups()) {
    const auto group = make_communicator(*job, device, members);
    const int64_t size = group->size();
    for (const int64_t count : {1, 100, 70'001}) {
      const at::Tensor expected = at::arange(size * count, at::kFloat).view({size, count});
      const at::Tensor all = at::zeros({size, count}, device);
      group->all_gather(all, expected[group->rank()].to(device))->wait();
      EXPECT_TRUE(all.cpu().equal(expected));

      const at::Tensor sum = expected[0].add(group->rank()).to(device);
      group->all_reduce(sum)->wait();
      EXPECT_TRUE(sum.cpu().equal(expected[0].mul(size).add(size * (size - 1) / 2)));
    }
  }
}

}  // namespace
}  // namespace upcast::dist
