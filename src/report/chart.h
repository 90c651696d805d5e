// A curve over the steps of a run, as inline SVG. The page's style sheet supplies the colours.
#pragma once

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

}  // namespace upcast
