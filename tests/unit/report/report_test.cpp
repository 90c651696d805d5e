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
  write_file(scratch / "config.yaml", "note: </pre><b>");
  write_file(scratch / "summary.json",
             R"({"<b>": "<b>", "precision": [{"part": "<b>", "dtype": "bf16", "bytes_per_rank": 2048}]})");
  write_file(scratch / "merge.json",
             R"({"warnings": ["<b>"], "tensors": [{"name": "<b>", "delta_kept": null}]})");
  EXPECT_THAT(html_report(scratch.path(), {{"<b>", "<b>", scratch / "merge.json"}}),
              AllOf(Not(HasSubstr("<b>")), HasSubstr("&#60;/pre&#62;"), HasSubstr("2.0 KiB"),
                    HasSubstr("Evaluation loss"), HasSubstr("1 of 1 tensors")));
}

TEST_F(Report, ThePageNeedsNoFileAndNoFiniteValue) {
  EXPECT_THAT(html_report(scratch.path()), HasSubstr("</html>"));
  train(0, 2, NAN);
  EXPECT_THAT(html_report(scratch.path()),
              AllOf(HasSubstr("Gradient norm"), Not(HasSubstr("Training loss"))));
}

TEST(Chart, FlatAndExtremeCurvesHaveFiniteCoordinates) {
  using Points = std::vector<ChartPoint>;
  for (const Points& points : {Points{{0, 0}}, Points{{7, 3}}, Points{{1, 65536}, {2, 65536}},
                               Points{{1, -2}, {2, -2}}, Points{{1, 1e-30}, {1e6, 1e30}}}) {
    EXPECT_THAT(chart_svg(points, true),
                AllOf(HasSubstr("<circle"), Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
  }
}

TEST(Chart, ALongCurveStaysSmallAndKeepsItsSpike) {
  std::vector<ChartPoint> points;
  for (int step = 1; step <= 100'000; ++step) points.push_back({1.0 * step, step == 777 ? 100.0 : 1.0});
  const std::string svg = chart_svg(points, true);
  EXPECT_LT(svg.size(), 20'000);
  EXPECT_THAT(svg, AllOf(HasSubstr(">100</text>"), HasSubstr(",10.0 ")));  // the band reaches the top
}

}  // namespace
}  // namespace upcast
