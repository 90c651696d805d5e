// Compares runs, for `upcast compare` and the end of a sweep. For rank 0; nothing here is collective.
#pragma once

#include <string>
#include <vector>

#include "src/support/files.h"

namespace upcast {

inline constexpr const char* kComparisonFile = "compare.html";

// Writes the page, atomically, and returns the table for a terminal, with its final newline. It changes
// nothing in the runs. A run that is named twice counts once, and a folder that holds no run shows as "not
// started". A run without a summary shows as "failed" only once its OutputLease is released. If `page` holds
// anything but an untouched comparison, that is set aside first.
std::string compare_runs(const std::vector<fs::path>& runs, const fs::path& page);

// Whether `path` is a page that compare_runs() wrote, and that nobody has changed.
bool is_comparison_page(const fs::path& path);

}  // namespace upcast
