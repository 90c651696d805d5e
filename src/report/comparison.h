// Runs side by side, as a table for a terminal and as a page. All of its text is plain, and may be the
// user's.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "src/report/curves.h"

namespace upcast {

// The most points of one run's curve on the page. Longer ones are thinned(), which also smooths them.
inline constexpr size_t kMostComparedPoints = 100;

struct Comparison {
  struct Row {
    std::string label;
    std::vector<std::string> cells;  // one for each column; empty where the run has no value
    bool is_best = false;
    bool went_wrong = false;       // its curves are dashed, and may leave the charts
    std::filesystem::path report;  // relative to the page; empty if the run has none
    Series series;
  };

  std::vector<std::string> columns;  // after that of the labels
  std::vector<Row> rows;             // best first
  std::vector<std::string> notes;
  std::vector<std::string> verdicts;  // which run is best, or why none is
};

// The table, the notes and then the verdicts.
std::string comparison_text(const Comparison& comparison);

// One file, with no script and nothing to fetch.
std::string comparison_page(const Comparison& comparison);

}  // namespace upcast
