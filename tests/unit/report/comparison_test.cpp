// tests/runs/test_compare.py compares real runs.
#include "src/report/comparison.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "src/run/compare.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

std::vector<ChartPoint> falling(int steps) {
  std::vector<ChartPoint> points;
  for (int step = 1; step <= steps; ++step) points.push_back({1.0 * step, 3 - 2.0 * step / steps});
  return points;
}

TEST(Comparison, TheTableLinesUpWideCharactersAndEscapesControls) {
  const Comparison comparison{.columns = {"state", "r"},
                              .rows = {{"日本語の", {"finished", "8"}, true}, {"a\nb", {"", "\x1b"}}},
                              .notes = {"Note\x1b."},
                              .verdicts = {"Best."}};
  EXPECT_EQ(comparison_text(comparison),
            "  run       state     r\n"
            "* 日本語の  finished  8\n"
            "  a\\nb      -         \\x1b\n"
            "\nNote\\x1b.\nBest.\n");
}

TEST(Comparison, ThePageEscapesEveryText) {
  const Comparison::Row row{"<b>", {"<b>"}, true, false, "a:\"b #/report.html", {{"loss", falling(3)}}};
  EXPECT_THAT(comparison_page({{"<b>"}, {row}, {"<b>"}, {"<b>"}}),
              AllOf(Not(HasSubstr("<b>")), HasSubstr(R"(href="a%3A%22b%20%23/report.html")"),
                    HasSubstr("Training loss"), Not(HasSubstr("Evaluation loss"))));
}

TEST(Comparison, ManyLongRunsMakeASmallPageWithTheBestOnTop) {
  Comparison comparison;
  const Series series = {{"loss", thinned(falling(1'000'000), kMostComparedPoints)}};
  for (int run = 0; run < 128; ++run)
    comparison.rows.push_back({.label = fmt::format("run {}", run), .is_best = run == 0, .series = series});
  const std::string page = comparison_page(comparison);
  EXPECT_LT(page.size(), 250'000);
  EXPECT_THAT(page, HasSubstr("119 more"));
  EXPECT_EQ(page.rfind("<g class="), page.find(R"(<g class="run r0 best">)"));
}

TEST(Comparison, ASweepsEndShowsAMemberThatNeverStartedAndKeepsAFileInItsWay) {
  const ScratchFolder sweep;
  const fs::path page = sweep.write(kComparisonFile, "mine");
  const std::vector<fs::path> members = {sweep / "absent", "tests/fixtures/release-00b3dbf/t5-fp16/run"};
  for (int time = 0; time < 2; ++time) {
    EXPECT_THAT(compare_runs(members, page),
                AllOf(HasSubstr("* run     stopped"), HasSubstr("  absent  not started  -"),
                      Not(HasSubstr("model.path"))));
  }
  EXPECT_TRUE(is_comparison_page(page));
  EXPECT_EQ(contents_of(sweep / "compare-kept.html"), "mine");
  EXPECT_EQ(std::distance(fs::directory_iterator(sweep.path()), {}), 2);
}

DrawnChart overlay(const std::vector<ChartLine>& lines) {
  return draw({.lines = lines, .allow_logarithmic = true, .cuts_spikes = true}, "");
}

TEST(Overlay, ThinningKeepsTheStartAndAveragesTheRest) {
  const std::vector<ChartPoint> points =
      thinned(std::vector<ChartPoint>{{0, 9}, {1, 1}, {2, 3}, {3, 4}, {4, 8}}, 3);
  std::string text;
  for (const auto& [step, value] : points) text += fmt::format("{:g}:{:g} ", step, value);
  EXPECT_EQ(text, "0:9 1.5:2 3.5:6 ");
}

TEST(Overlay, NeitherARunThatWentWrongNorASpikeSetsTheScale) {
  ChartLine spiking{falling(100)};
  spiking.points[50].value = 500;
  const ChartLine wrong{.points = {{1, 3}, {2, 1e300}}, .sets_scale = false};
  const auto [svg, cut_off] = overlay({{falling(100)}, spiking, wrong});
  EXPECT_EQ(cut_off, 2);
  EXPECT_THAT(svg, AllOf(HasSubstr(R"(y="0.0%" dy="4" text-anchor="end">3<)"), HasSubstr(",-10000.0 ")));
  EXPECT_EQ(overlay({wrong}).lines_cut_off, 0);
}

TEST(Overlay, ValuesThatALogarithmicAxisLacksHaveFiniteCoordinates) {
  const ChartLine wrong{.points = {{1, 0}, {2, -1}}, .sets_scale = false};
  EXPECT_THAT(overlay({{{{1, 1}, {2, 1e-6}}}, wrong}).html,
              AllOf(HasSubstr("log scale"), Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
}

}  // namespace
}  // namespace upcast
