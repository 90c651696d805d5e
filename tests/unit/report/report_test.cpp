// tests/runs/test_report.py reads the event files with TensorBoard, and the page with a browser.
#include <gmock/gmock.h>

#include <cmath>

#include "src/report/chart.h"
#include "src/report/html_report.h"
#include "src/report/metrics_file.h"
#include "src/report/run_log.h"
#include "src/support/files.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Report : public testing::Test {
 protected:
  Report() { testing::internal::CaptureStderr(); }
  ~Report() override { testing::internal::GetCapturedStderr(); }

  void train(int64_t completed, int64_t last, double loss) const {
    RunLog log(scratch.path(), completed, 10);
    for (int64_t step = completed + 1; step <= last; ++step) {
      log.record(UpdateRecord{.step = step, .loss = loss});
      if (step % 2 == 0) log.record(EvalRecord{.step = step, .eval_loss = loss});
    }
  }

  std::string read(const char* name) const { return contents_of(scratch / name); }

  // "3:0.5" for an update, "e3:0.5" for an evaluation.
  std::vector<std::string> records() const {
    std::vector<std::string> found;
    for_each_metric(scratch / kMetricsFileName, [&](const Json& record) {
      const bool evaluation = record.contains("eval_loss");
      found.push_back(fmt::format("{}{}:{}", evaluation ? "e" : "", record.at("step").get<int>(),
                                  record.at(evaluation ? "eval_loss" : "loss").get<double>()));
    });
    return found;
  }

  ScratchFolder scratch;
};

TEST_F(Report, AnUpdateIsOneLineWithEveryField) {
  RunLog log(scratch.path(), 0, 1);
  log.record(UpdateRecord{1, 0.1, 2.5, 2e-4, 1024, 3, 40, 50.5, 60, 70, {{"epoch", 0.25}}});
  EXPECT_EQ(read(kMetricsFileName),
            R"({"step":1,"loss":0.1,"grad_norm":2.5,"learning_rate":0.0002,"loss_scale":1024.0,)"
            R"("overflow_retries":3,"tokens":40,"tokens_per_second":50.5,"peak_memory_bytes":60,)"
            R"("gathered_bytes":70,"epoch":0.25})"
            "\n");
}

TEST_F(Report, ResumingDropsLaterAndTornLines) {
  train(0, 4, 1.5);
  write_file(scratch / kMetricsFileName, read(kMetricsFileName) + R"({"step":5,"lo)");
  train(2, 3, 2.5);
  EXPECT_THAT(records(), ElementsAre("1:1.5", "2:1.5", "e2:1.5", "3:2.5"));
  EXPECT_THAT(read(kMetricsFileName), Not(HasSubstr(R"("step":5)")));
}

TEST_F(Report, AFreshRunKeepsNothing) {
  RunLog(scratch.path(), 0, 10).record(EvalRecord{.step = 0, .eval_loss = 9});
  train(0, 1, 2.5);
  EXPECT_THAT(records(), ElementsAre("1:2.5"));
}

TEST_F(Report, AStepIsEvaluatedOnce) {
  train(0, 2, 1.5);
  RunLog(scratch.path(), 2, 2).record(EvalRecord{.step = 2, .eval_loss = 0.5});
  EXPECT_THAT(records(), ElementsAre("1:1.5", "2:1.5", "e2:0.5"));
}

TEST_F(Report, ThePageEscapesWhatFilesSay) {
  train(0, 2, 1.5);
  write_file(scratch / "config.yaml", "note: </pre><u>");
  write_file(scratch / "summary.json",
             R"({"<u>": "<u>", "precision": [{"part": "<u>", "dtype": "bf16", "bytes_per_rank": 2048}]})");
  write_file(scratch / "merge.json",
             R"({"warnings": ["<u>"], "tensors": [{"name": "<u>", "delta_kept": null}]})");
  EXPECT_THAT(html_report(scratch.path(), {{"<u>", "<u>", scratch / "merge.json"}}),
              AllOf(Not(HasSubstr("<u>")), HasSubstr("&#60;/pre&#62;"), HasSubstr("2.0 KiB"),
                    HasSubstr("Training and evaluation loss"), HasSubstr("1 of 1 tensors")));
}

TEST_F(Report, ThePageNeedsNoFileAndNoFiniteValue) {
  EXPECT_THAT(html_report(scratch.path()), HasSubstr("</html>"));
  train(0, 2, NAN);
  EXPECT_THAT(html_report(scratch.path()), AllOf(HasSubstr("Gradient norm"), Not(HasSubstr("<h2>Loss"))));
}

TEST_F(Report, AnObjectivesFiguresGetChartsAndItsAccuracyAndMarginAProgressLine) {
  {
    RunLog log(scratch.path(), 0, 2);
    log.record(UpdateRecord{.step = 1, .extra = {{"rewards/margins", 1.5}, {"rewards/accuracies", 0.75}}});
    log.record(UpdateRecord{.step = 2, .extra = {{"kl", 0.5}}});
    log.record(EvalRecord{2, 0.5, {{"f1", 0.5}, {"f1/<b>\x1b", 0.25}, {"logps/chosen", -3}}});
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("loss 0.0000  accuracy 0.75  margin 1.5  grad_norm"),
                    HasSubstr("eval_loss 0.5000  eval_f1 0.5000\n")));
  testing::internal::CaptureStderr();
  EXPECT_THAT(html_report(scratch.path()),
              AllOf(HasSubstr("Training reward accuracy <small>last 0.75"), HasSubstr("Training KL estimate"),
                    HasSubstr("Evaluation log-probability, chosen <small>last -3"),
                    HasSubstr(R"(&#60;b&#62;\x1b <small>last 0.25)"), Not(HasSubstr("token accuracy"))));
}

SamplesRecord answering(int64_t step, const std::string& text) {
  return {step, {{.prompt = "Why <b>?", .expected = "So.", .text = text, .ids = {7}, .finish = "stop"}}};
}

TEST_F(Report, SamplesAreRolledBackAsMetricsAre) {
  train(0, 1, 1.5);
  EXPECT_FALSE(fs::exists(scratch / kSamplesFileName));
  {
    RunLog log(scratch.path(), 0, 10);
    for (const int64_t step : {0, 2, 4}) log.record(answering(step, "old"));
  }
  RunLog(scratch.path(), 2, 10).record(answering(2, "new"));
  const std::string line =
      R"({{"step":{},"samples":[{{"prompt":"Why <b>?","expected":"So.","text":"{}","ids":[7],"finish":"stop"}}]}})"
      "\n";
  EXPECT_EQ(read(kSamplesFileName),
            fmt::format(fmt::runtime(line), 0, "old") + fmt::format(fmt::runtime(line), 2, "new"));
  train(0, 1, 1.5);
  EXPECT_EQ(read(kSamplesFileName), "");
}

TEST_F(Report, ThePageJoinsEqualAnswersAndFoldsTheMiddleOnes) {
  RunLog log(scratch.path(), 0, 100);
  for (int step = 0; step <= 20; ++step) log.record(answering(step, fmt::format("<i>{}", std::min(step, 9))));
  log.record(SamplesRecord{21, {{.ids = {7, 8}, .finish = "length", .prompt_ids = {5, 6}}}});
  EXPECT_THAT(html_report(scratch.path()),
              AllOf(HasSubstr("Why &#60;b&#62;?"), Not(HasSubstr("<i>")), HasSubstr("Step 0<"),
                    HasSubstr("<summary>Steps 1 to 6: 6 more answers"), HasSubstr("Steps 9 to 20<"),
                    HasSubstr("Prompt 2</small><p dir=\"auto\">5 6<"),
                    HasSubstr("Step 21, did not stop</small><p dir=\"auto\">7 8<")));
}

std::string chart_of(const std::vector<ChartPoint>& points) {
  return draw({.lines = {{points}}, .allow_logarithmic = true}, "").html;
}

TEST(Chart, FlatAndExtremeCurvesHaveFiniteCoordinates) {
  using Points = std::vector<ChartPoint>;
  for (const Points& points : {Points{{0, 0}}, Points{{7, 3}}, Points{{1, 65536}, {2, 65536}},
                               Points{{1, -2}, {2, -2}}, Points{{1, 1e-30}, {1e6, 1e30}}}) {
    EXPECT_THAT(chart_of(points),
                AllOf(HasSubstr(R"(class="dot")"), Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
  }
}

TEST(Chart, ALongCurveStaysSmallAndKeepsItsSpike) {
  std::vector<ChartPoint> points;
  for (int step = 1; step <= 100'000; ++step) points.push_back({1.0 * step, step == 777 ? 100.0 : 1.0});
  const std::string svg = chart_of(points);
  EXPECT_LT(svg.size(), 20'000);
  EXPECT_THAT(svg, AllOf(HasSubstr(">100</text>"), HasSubstr(",0.0 ")));  // the band reaches the top
}

}  // namespace
}  // namespace upcast
