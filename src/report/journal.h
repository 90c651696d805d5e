// What befell a run, for its report: where it resumed, its warnings, and the error that ended its latest
// launch. Like metrics.jsonl, the file has one JSON object a line, each with a "step". For rank 0.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace upcast {

// Within the run's folder. It lies among Upcast's notes, so that it is never in the way of a user's file.
inline constexpr const char* kJournalFile = ".record/journal.jsonl";
inline constexpr size_t kMostWarnings = 200;

struct Journal {
  struct Warning {
    int64_t step = 0;  // the updates done, or under way
    std::string text;
  };
  std::set<int64_t> resumes;
  std::vector<Warning> warnings;  // each text once
  std::string failure;
};

// Empty for a run without the file.
Journal read_journal(const std::filesystem::path& output);

// For a launch that goes on after `completed_steps`. It drops what happened later and the last failure, or
// everything for a fresh run. Then it records the resume, and the warnings so far.
void begin_journal(const std::filesystem::path& output, int64_t completed_steps);

// Records what this process has warned of since the last call, as far as it concerns this run.
void journal_warnings(const std::filesystem::path& output, int64_t step);

// The same, and then the failure, at the last step of metrics.jsonl.
void journal_failure(const std::filesystem::path& output, std::string_view message);

}  // namespace upcast
