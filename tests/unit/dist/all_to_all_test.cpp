#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include <fstream>

#include "tests/unit/dist/ranks.h"
#include "tests/unit/scratch.h"

namespace upcast::dist {
namespace {

using Counts = std::vector<int64_t>;
using Rows = std::function<int64_t(int from, int to)>;  // by rank in the group

// One all-to-all of rows [3, 5], started on construction. The values depend on both ends' ranks in the job.
class Exchange {
 public:
  Exchange(Communicator& group, const RankList& members, const Rows& rows, at::ScalarType dtype) {
    const auto part = [&](int from, int to) {
      const at::Tensor values =
          at::arange(rows(from, to) * 15, at::kInt) + 11 * members[from] + 3 * members[to];
      return values.remainder(127).to(dtype).view({rows(from, to), 3, 5});
    };
    std::vector<at::Tensor> sent;
    std::vector<at::Tensor> due;
    Counts sent_rows;
    Counts due_rows;
    for (int member = 0; member < group.size(); ++member) {
      sent_rows.push_back(sent.emplace_back(part(group.rank(), member)).size(0));
      due_rows.push_back(due.emplace_back(part(member, group.rank())).size(0));
    }
    expected_ = at::cat(due);
    received_ = at::zeros(expected_.sizes(), expected_.options().device(device));
    pending_ = group.all_to_all(received_, due_rows, at::cat(sent).to(device), sent_rows);
  }

  bool delivers() {
    pending_->wait();
    return received_.cpu().equal(expected_);
  }

 private:
  at::Tensor expected_;
  at::Tensor received_;
  std::unique_ptr<Pending> pending_;
};

int64_t uneven(int from, int to) {
  return (5 * from + 2 * to + 1) % 4 * 7;
}

TEST(AllToAll, DeliversAnyCountsOfAnyDtypeWithinEachGroup) {
  const std::map<std::string, Rows> patterns = {
      {"nothing", [](int, int) { return 0; }},
      {"even", [](int, int) { return 4; }},
      {"uneven", uneven},
      {"all to one", [](int from, int to) { return to == 0 ? 9 + from : 0; }},
      {"one to the others", [](int from, int to) { return from == 0 ? to : 0; }},
      {"each to itself", [](int from, int to) { return from == to ? 2 : 0; }}};
  for (const RankList& members : groups()) {
    const auto group = make_communicator(*job, device, members);
    for (const auto& [name, rows] : patterns) {
      for (const at::ScalarType dtype : {at::kByte, at::kBFloat16, at::kFloat, at::kLong})
        EXPECT_TRUE(Exchange(*group, members, rows, dtype).delivers()) << name << ", " << dtype;
    }
  }
}

// Over MPI, the first pair needs more rounds than the others, which go on to the later collectives meanwhile.
TEST(AllToAll, KeepsItsOrderAmongOtherCollectivesOfOtherGroups) {
  const Rows lopsided = [](int from, int to) { return from == 1 && to == 0 ? 300'000 : 1; };
  const auto world = make_world(*job, device);
  std::vector<Exchange> exchanges;
  std::vector<std::pair<at::Tensor, std::unique_ptr<Pending>>> sums;
  for (const RankList& members : groups()) {
    const auto group = make_communicator(*job, device, members);
    exchanges.emplace_back(*group, members, lopsided, at::kFloat);
    const at::Tensor ones = at::zeros({1000}, device) + 1;
    sums.emplace_back(ones, world->all_reduce(ones));
    exchanges.emplace_back(*group, members, uneven, at::kHalf);
  }
  for (; !exchanges.empty(); exchanges.pop_back()) EXPECT_TRUE(exchanges.back().delivers());
  for (const auto& [sum, pending] : sums) {
    pending->wait();
    EXPECT_TRUE(sum.eq(job->size()).all().item<bool>());
  }
}

TEST(AllToAll, SendsAPartBeyondTwoGibibytes) {
  const int64_t count = (int64_t{1} << 28) + 1001;
  const int last = job->size() - 1;
  Counts sent_rows(job->size());
  Counts due_rows(job->size());
  if (job->rank() == 0) sent_rows[last] = count;
  if (job->rank() == last) due_rows[0] = count;
  const auto options = at::TensorOptions(at::kLong).device(device);
  const at::Tensor sent = at::empty({sent_rows[last]}, options);
  const at::Tensor received = at::empty({due_rows[0]}, options);
  // Only the marked pages are touched, so the sender's tensor costs next to no memory.
  const auto marks = [&](const at::Tensor& all) { return all.slice(0, count % 65536 - 1, count, 65536); };
  const auto expected = [&](const at::Tensor& all) { return at::arange(marks(all).numel(), options) + 1; };
  marks(sent).copy_(expected(sent));
  make_world(*job, device)->all_to_all(received, due_rows, sent, sent_rows)->wait();
  EXPECT_TRUE(marks(received).equal(expected(received)));
}

TEST(AllToAll, RefusesCountsAndTensorsThatDoNotFit) {
  const auto world = make_world(*job, device);
  const Counts two(job->size(), 2);
  const auto rows = [&](int64_t each, int64_t width) {
    return at::zeros({each * job->size(), width}, device);
  };
  const auto refuses = [&](const at::Tensor& incoming, const Counts& counts, const at::Tensor& outgoing,
                           const char* cause) {
    EXPECT_THAT([&] { return world->all_to_all(incoming, counts, outgoing, two); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(cause)));
  };
  const at::Tensor good = rows(2, 4);
  refuses(rows(3, 4), two, good, "do not divide");
  refuses(rows(2, 4), Counts(job->size() + 1, 2), good, "do not divide");
  refuses(good.sum(), two, good, "do not divide");
  refuses(rows(2, 5), two, good, "different rows");
  refuses(good.to(at::kHalf), two, good, "different rows");
  refuses(rows(2, 8).narrow(1, 0, 4), two, good, "contiguous");
  refuses(rows(3, 4), Counts(job->size(), 3), good, "sends itself 2 rows, and expects 3");
  refuses(good, two, good, "overlap");
  if (job->size() == 1) return;
  Counts negative = two;
  negative[0] = -1;
  negative[1] = 5;
  refuses(rows(2, 4), negative, good, "do not divide");
}

TEST(AllToAll, IsRecordedAlikeOnAllRanks) {
  const ScratchFolder folder;
  const RankList members = groups().back();
  setenv("UPCAST_RECORD_COLLECTIVES", folder.path().c_str(), 1);
  const auto group = make_communicator(*job, device, members);
  unsetenv("UPCAST_RECORD_COLLECTIVES");
  EXPECT_TRUE(Exchange(*group, members, uneven, at::kFloat).delivers());
  std::string line;
  std::getline(std::ifstream(folder / fmt::format("rank-{}.txt", job->rank())), line);
  EXPECT_EQ(line, fmt::format("all_to_all ranks={} row_bytes=60", job->size()));
}

}  // namespace
}  // namespace upcast::dist
