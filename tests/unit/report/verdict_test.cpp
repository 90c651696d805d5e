// The verdict and the sources, on folders that are written by hand. tests/runs/test_verdict.py has real runs.
#include "src/report/verdict.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "src/report/html_report.h"
#include "src/report/run_log.h"
#include "src/support/log.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class Folder : public testing::Test {
 protected:
  void configure(const std::vector<std::string>& settings) const {
    scratch.write("config.yaml", config_yaml(load_config("", settings)));
  }

  // A run of 10 steps whose result is the last, and whose best is step 4 if that is lower.
  std::string verdict(double start, double best, double last, const Json& more = Json::object()) const {
    Json summary = {{"finished", true},         {"steps", 10},
                    {"total_steps", 10},        {"result_step", 10},
                    {"start_eval_loss", start}, {"best_eval_loss", best},
                    {"result_eval_loss", last}, {"best_step", best < last ? 4 : 10}};
    summary.update(more);
    scratch.write("summary.json", summary.dump());
    const Verdict found = judge(ReportedRun(scratch.path()));
    return fmt::format("{}: {}", choice_name(found.tone), found.headline);
  }

  void train(double first, double last) const {
    std::string lines;
    for (int step = 1; step <= 10; ++step)
      lines += Json{{"step", step}, {"loss", first + (last - first) * step / 10}}.dump() + "\n";
    scratch.write("metrics.jsonl", lines);
  }

  ScratchFolder scratch;
};

TEST_F(Folder, OnlyAClearGainIsGood) {
  EXPECT_EQ(verdict(2, 1.5, 1.5), "good: Better than the base: the evaluation loss fell by 25%");
  EXPECT_EQ(verdict(2, 1e-4, 1e-4), "good: Better than the base: the evaluation loss fell by over 99.9%");
  EXPECT_EQ(verdict(2, 1.99, 1.99), "caution: Hardly better than the base: the evaluation loss fell by 0.5%");
  EXPECT_EQ(verdict(2, 2, 2), "bad: No better than the base");
  EXPECT_EQ(verdict(2, 2.001, 2.1), "bad: Worse than the base: the evaluation loss rose by 5.0%");
  configure({"adapter.init_from=/a"});
  EXPECT_THAT(verdict(2, 1, 1), HasSubstr("than the starting adapter"));
}

TEST_F(Folder, ItOverfitsIfTheLastStepGivesBackMuchWhileTheTrainingLossFalls) {
  train(2, 0.5);
  EXPECT_EQ(verdict(2, 1, 1.2), "caution: Overfitted: step 4 is better than the last");
  EXPECT_EQ(verdict(2, 1, 2.5), "bad: Overfitted, and worse than the base: step 4 is better than the last");
  EXPECT_THAT(verdict(2, 1, 1.005), HasSubstr("good: "));
  EXPECT_THAT(verdict(2, 0.002, 0.003), HasSubstr("good: "));
  train(1, 1.5);
  EXPECT_EQ(verdict(2, 1, 1.2), "caution: Past its best: step 4 is better than the last");
}

TEST_F(Folder, ARunThatDidNotFinishIsNeverGood) {
  EXPECT_EQ(verdict(2, 3, 3, {{"finished", false}, {"total_steps", 20}}),
            "bad: Stopped at step 10 of 20, and so far worse than the base");
  EXPECT_THAT(verdict(2, 1, 9, {{"finished", false}, {"diverged", true}}), HasSubstr("bad: Diverged"));
  EXPECT_THAT(verdict(2, 1, 1, {{"finished", false}}), HasSubstr("unknown: Stopped after training"));
  journal_failure(scratch.path(), "the merge <b>\xff");
  EXPECT_THAT(verdict(2, 1, 1, {{"finished", false}}), HasSubstr("bad: Failed after training"));
  EXPECT_THAT(html_report(scratch.path()), HasSubstr(R"(<pre>the merge &#60;b&#62;\xff</pre>)"));
  EXPECT_EQ(judge(ReportedRun(scratch.path()), /*is_merged=*/true).tone, Verdict::Tone::good);
}

TEST_F(Folder, SourcesShareTwoChartsAndTheProgressLineHasOnlyTheirLosses) {
  configure({"model.path=/hub/models--org--model/snapshots/0a1b", "data.eval=0.1",
             "data.train=[{path: a, name: <b>}, {path: b, name: my_code}]"});
  testing::internal::CaptureStderr();
  {
    RunLog log(scratch.path(), 0, 10);
    for (const auto& [step, chat, code] : {std::tuple{0, 3.0, 1.0}, {10, 0.5, 1.5}}) {
      log.record(
          EvalRecord{step,
                     (chat + code) / 2,
                     {{"nll_loss", 7}, {"<b>_loss", chat}, {"<b>_nll_loss", 8}, {"my_code_loss", code}}});
      log.record(UpdateRecord{
          .step = step + 1,
          .extra = {
              {"examples/<b>", 3}, {"loss/<b>", chat}, {"examples/my_code", 1}, {"loss/my_code", code}}});
    }
  }
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      HasSubstr("eval_loss 1.0000  eval_nll_loss 7.0000  eval_<b>_loss 0.5000  eval_my_code_loss 1.5000\n"));
  EXPECT_EQ(verdict(2, 1, 1),
            "caution: Better than the base: the evaluation loss fell by 50%, but rose on 1 of the sets");
  const std::string page = html_report(scratch.path());
  EXPECT_THAT(page, AllOf(HasSubstr("<h1>org/model</h1>"), HasSubstr("The loss rose on my_code (by 50%)."),
                          HasSubstr("&#60;b&#62;</td><td>75.0%</td><td>3.0000 &rarr;&nbsp;0.5000<"),
                          HasSubstr("1.0000 &rarr;&nbsp;1.5000 <mark>worse"), Not(HasSubstr("<b>"))));
  EXPECT_THAT(page.substr(page.find("<h2>Other figures")), Not(HasSubstr("my_code</title>")));
}

TEST_F(Folder, TheJournalKeepsEachWarningOnceAndOnlySoMany) {
  testing::internal::CaptureStderr();
  for (size_t index = 0; index < 4 * kMostWarnings; ++index) warn("number {}", index / 2);
  testing::internal::GetCapturedStderr();
  begin_journal(scratch.path(), 0);
  const Journal journal = read_journal(scratch.path());
  ASSERT_EQ(journal.warnings.size(), kMostWarnings);
  EXPECT_EQ(std::ranges::count(journal.warnings, "number 1", &Journal::Warning::text), 1);
  EXPECT_THAT(html_report(scratch.path()), HasSubstr("keeps its first 200 warnings"));
}

}  // namespace
}  // namespace upcast
