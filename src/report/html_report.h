// OUTPUT/report.html: one page, with no script and nothing to fetch.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace upcast {

// An adapter or a merged model of the run.
struct ReportedOutput {
  std::string folder;
  std::string contents;                // "the adapter of step 200"
  std::filesystem::path merge_report;  // empty for an adapter
  bool is_result = false;
};

// Shows whichever of metrics.jsonl, samples.jsonl, summary.json, config.yaml and the journal `output` holds,
// and the outputs. summary.json's "precision" is a list of {"part", "dtype", "bytes_per_rank"}.
std::string html_report(const std::filesystem::path& output, const std::vector<ReportedOutput>& outputs = {});

}  // namespace upcast
