#include "dist/together.h"

#include <c10/util/Exception.h>
#include <gmock/gmock.h>

#include "src/support/error.h"
#include "tests/unit/dist/ranks.h"

namespace upcast::dist {
namespace {

using testing::HasSubstr;
using testing::StartsWith;
using testing::StrEq;
using testing::ThrowsMessage;

// Collective. Only the last rank throws `error`.
template <class Error>
void fail_last(const Error& error) {
  together(*job, [&] {
    // NOLINTNEXTLINE(bugprone-exception-copy-constructor-throws): LibTorch's errors hold strings
    if (job->rank() == job->size() - 1) throw error;
    return "";
  });
}

std::string place(int rank, std::string_view activity) {
  return job->size() == 1 ? "" : fmt::format("rank {} on {} ({}): ", rank, job->host(), activity);
}

TEST(Together, SharesResults) {
  const std::vector<std::string> all = together(*job, [] { return std::string(job->rank(), 'x'); });
  for (int rank = 0; rank < job->size(); ++rank) EXPECT_EQ(all.at(rank), std::string(rank, 'x'));
  int calls = 0;
  EXPECT_EQ(on_rank_zero(*job, [&] { return std::to_string(++calls); }), "1");
  EXPECT_EQ(calls, job->rank() == 0);
  EXPECT_TRUE(rank_zero_finds(*job, [] { return job->rank() == 0; }));
}

TEST(Together, KeepsAnErrorsTypeOnAllRanks) {
  EXPECT_THAT([] { fail_last(InputError("a {{}}")); }, ThrowsMessage<InputError>(StrEq("a {}")));
  EXPECT_THAT([] { fail_last(NumericalError("b")); }, ThrowsMessage<NumericalError>(StrEq("b")));
  EXPECT_THAT([] { fail_last(StoppedError("c")); }, ThrowsMessage<StoppedError>(StrEq("c")));
  EXPECT_THROW(fail_last(std::bad_alloc()), std::bad_alloc);
  EXPECT_THROW(fail_last(c10::OutOfMemoryError("d")), c10::OutOfMemoryError);
  EXPECT_THAT([] { fail_last(c10::Error("bad shape")); }, ThrowsMessage<c10::Error>(HasSubstr("bad shape")));
}

TEST(Together, SaysWhereTheMachineFailedUnlessItDidEverywhere) {
  const auto full = []() -> std::string { throw std::runtime_error("full"); };
  job->set_activity("saving");
  EXPECT_THAT([] { fail_last(SystemError("full")); },
              ThrowsMessage<SystemError>(StrEq(place(job->size() - 1, "saving") + "full")));
  EXPECT_THAT([&] { on_rank_zero(*job, "writing", full); },
              ThrowsMessage<SystemError>(StrEq(place(0, "writing") + "full")));
  EXPECT_THAT([&] { together(*job, full); }, ThrowsMessage<SystemError>(StrEq("full")));
}

TEST(Together, ThrowsTheLowestRanksError) {
  const auto own = []() -> std::string { throw InputError("file {}", job->rank()); };
  EXPECT_THAT([&] { together(*job, own); }, ThrowsMessage<InputError>(StrEq("file 0")));
}

TEST(Agreement, NamesARankThatDiffersAndIgnoresThoseWithoutAValue) {
  EXPECT_NO_THROW(require_agreement(*job, "model", job->rank() % 2 == 0 ? std::optional("a") : std::nullopt));
  if (job->size() == 1) return;
  EXPECT_THAT([] { require_agreement(*job, "model", job->rank() == 1 ? "b" : "a"); },
              ThrowsMessage<InputError>(StartsWith("rank 1 on ")));
}

}  // namespace
}  // namespace upcast::dist
