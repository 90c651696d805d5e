// OUTPUT/report.html: one page, with no script and nothing to fetch.
#pragma once

#include <filesystem>

namespace upcast {

// Shows whichever of metrics.jsonl, summary.json and config.yaml `output` holds, and the merge report if that
// file exists. summary.json's "precision" is a list of {"part", "dtype", "bytes_per_rank"}.
void write_html_report(const std::filesystem::path& output, const std::filesystem::path& merge_report = {});

}  // namespace upcast
