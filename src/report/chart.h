// Curves over the steps of runs, as inline SVG. The page's style sheet supplies the colours.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace upcast {

struct ChartPoint {
  double step = 0;
  double value = 0;  // finite
};

// `points` is not empty, and is in order of step. A long curve is drawn as means with a band from minimum to
// maximum, so a spike stays visible. With `allow_logarithmic`, positive values that span orders of magnitude
// get a logarithmic axis.
std::string chart_svg(const std::vector<ChartPoint>& points, bool allow_logarithmic);

// At most `most` points: the first as it is, and then means of neighbours.
std::vector<ChartPoint> thinned(const std::vector<ChartPoint>& points, size_t most);

struct ChartLine {
  std::vector<ChartPoint> points;  // not empty, and in order of step
  std::string name;                // shown under the pointer
  std::string classes;             // for the style sheet
  bool sets_scale = true;
};

struct Overlay {
  std::string svg;
  int64_t lines_cut_off = 0;  // those that leave the frame
};

// `lines`, which is not empty, over each other with the last on top. The value axis fits those that set the
// scale, or all if none does. With `allow_logarithmic` it also leaves out rare spikes.
Overlay overlay_svg(const std::vector<ChartLine>& lines, bool allow_logarithmic);

}  // namespace upcast
