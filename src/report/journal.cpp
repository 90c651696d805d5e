#include "src/report/journal.h"

#include <algorithm>

#include "src/report/metrics_file.h"
#include "src/support/files.h"
#include "src/support/printable.h"
#include "src/support/warnings.h"

namespace upcast {
namespace {

void write_journal(const fs::path& output, const Journal& journal, int64_t step) {
  std::string text;
  const auto add = [&](int64_t at, const char* kind, const Json& value) {
    text += Json{{"step", at}, {kind, value}}.dump() + "\n";
  };
  for (const int64_t resume : journal.resumes) add(resume, "resumed", true);
  for (const auto& [at, warning] : journal.warnings) add(at, "warning", warning);
  if (!journal.failure.empty()) add(step, "failure", journal.failure);
  make_folders((output / kJournalFile).parent_path());
  write_file_atomically(output / kJournalFile, text);
}

// A member of a sweep is labelled by its folder's name.
std::vector<std::string> new_warnings(const fs::path& output) {
  std::vector<std::string> texts = take_warnings(output.filename().string());
  for (std::string& text : texts) text = printable(text);
  return texts;
}

// False if it adds none.
bool add_warnings(Journal& journal, const std::vector<std::string>& texts, int64_t step) {
  std::vector<Journal::Warning>& warnings = journal.warnings;
  const size_t before = warnings.size();
  for (const std::string& text : texts) {
    if (warnings.size() < kMostWarnings && std::ranges::count(warnings, text, &Journal::Warning::text) == 0)
      warnings.push_back({step, text});
  }
  return warnings.size() > before;
}

}  // namespace

Journal read_journal(const fs::path& output) {
  Journal journal;
  for_each_metric(output / kJournalFile, [&](const Json& record) {
    const auto step = record.at("step").get<int64_t>();
    if (record.contains("resumed")) journal.resumes.insert(step);
    if (const Json text = record.value("warning", Json()); text.is_string())
      journal.warnings.push_back({step, text.get<std::string>()});
    if (const Json text = record.value("failure", Json()); text.is_string())
      journal.failure = text.get<std::string>();
  });
  return journal;
}

void begin_journal(const fs::path& output, int64_t completed_steps) {
  Journal journal;
  if (completed_steps > 0) {
    journal = read_journal(output);
    journal.failure.clear();
    std::erase_if(journal.resumes, [&](int64_t step) { return step > completed_steps; });
    std::erase_if(journal.warnings, [&](const auto& warning) { return warning.step > completed_steps; });
    journal.resumes.insert(completed_steps);
  }
  add_warnings(journal, new_warnings(output), completed_steps);
  write_journal(output, journal, completed_steps);
}

void journal_warnings(const fs::path& output, int64_t step) {
  const std::vector<std::string> texts = new_warnings(output);
  if (texts.empty()) return;
  Journal journal = read_journal(output);
  if (add_warnings(journal, texts, step)) write_journal(output, journal, step);
}

void journal_failure(const fs::path& output, std::string_view message) {
  int64_t step = 0;
  for_each_metric(output / kMetricsFileName, [&](const Json& record) { record.at("step").get_to(step); });
  Journal journal = read_journal(output);
  add_warnings(journal, new_warnings(output), step);
  journal.failure = printable(message);
  write_journal(output, journal, step);
}

}  // namespace upcast
