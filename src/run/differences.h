// What tells runs apart: their names, and the settings in which they differ.
#pragma once

#include "src/run/standing.h"

namespace upcast {

// Each folder's name, with as many of the folders above it as set it apart from the others.
std::vector<std::string> distinct_labels(const std::vector<fs::path>& folders);

struct Column {
  std::string title;
  std::vector<std::string> cells;  // one for each run; empty where it has no value
};

// A column for each key that has two values among the runs that it applies to, in the order of the reference.
// Where a run writes is no difference.
std::vector<Column> differing_settings(const std::vector<Standing>& runs);

}  // namespace upcast
