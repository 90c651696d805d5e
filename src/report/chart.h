// Curves over the steps of runs, as inline SVG. The page's style sheet supplies the colours and the size. The
// curves stretch to that size and the text does not, so a chart is as legible on a phone as on a desk.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace upcast {

struct ChartPoint {
  double step = 0;
  double value = 0;  // finite
};

// `group` is not empty.
ChartPoint mean_of(std::span<const ChartPoint> group);

// At most `most` points: the first as it is, and then means of neighbours.
std::vector<ChartPoint> thinned(std::span<const ChartPoint> points, size_t most);

// A longer curve is drawn as means with a band from minimum to maximum, so a spike stays visible.
inline constexpr size_t kMostChartPoints = 200;

struct ChartLine {
  std::vector<ChartPoint> points;  // not empty, and in order of step
  std::string name;                // shown under the pointer
  std::string classes;             // for the style sheet
  bool sets_scale = true;
  bool is_exact = false;  // it has dots whatever else the chart holds, and none of its values is a spike
};

// With a step alone, an upright line. With a value alone, a level one. With both, a ring.
struct ChartMark {
  std::optional<double> step;
  std::optional<double> value;
  std::string name;
  std::string classes;
};

struct Chart {
  std::vector<ChartLine> lines;  // not empty. The last is on top
  std::vector<ChartMark> marks;
  bool allow_logarithmic = false;  // for positive values that span orders of magnitude
  bool cuts_spikes = false;        // rare ones do not set the scale
};

struct DrawnChart {
  std::string html;
  int64_t lines_cut_off = 0;  // those that leave the frame
};

// The value axis fits the lines that set the scale, or all if none does. `title` is for screen readers.
DrawnChart draw(const Chart& chart, const std::string& title);

}  // namespace upcast
