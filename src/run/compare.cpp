#include "src/run/compare.h"

#include <algorithm>
#include <set>

#include "src/report/comparison.h"
#include "src/run/differences.h"
#include "src/run/ranking.h"
#include "src/run/run_folder.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// The page's last line. It vouches for the rest, so that no record of the page is needed elsewhere.
std::string seal_of(std::string_view html) {
  return fmt::format("<!-- upcast compare {} -->\n", hash_hex(html));
}

std::vector<Standing> read_runs(std::vector<fs::path> folders) {
  std::set<fs::path> seen;
  std::erase_if(folders, [&](const fs::path& folder) { return !seen.insert(real_path(folder)).second; });
  const std::vector<std::string> labels = distinct_labels(folders);
  std::vector<Standing> runs;
  runs.reserve(folders.size());
  for (size_t i = 0; i < folders.size(); ++i) runs.push_back(read_standing(real_path(folders[i]), labels[i]));
  return runs;
}

std::string steps_text(const Standing& run) {
  if (run.state == RunState::not_started) return "";
  const bool is_short = run.total_steps && *run.total_steps != run.steps;
  return is_short ? fmt::format("{}/{}", run.steps, *run.total_steps) : std::to_string(run.steps);
}

std::string score_text(const std::optional<Progress::Score>& score, bool with_step) {
  if (!score) return "";
  return loss_text(score->loss) + (with_step ? fmt::format(" (step {})", score->step) : "");
}

// Those for which some run has a value.
std::vector<Column> outcome_columns(const std::vector<Standing>& runs, const Ranking& ranking) {
  std::vector<Column> columns;
  const auto add = [&](const char* title, const std::function<std::string(const Standing&)>& cell) {
    Column& column = columns.emplace_back(Column{title});
    for (const Standing& run : runs) column.cells.push_back(cell(run));
  };
  columns.push_back({"group", std::vector<std::string>(runs.size())});
  for (const Ranking::Place& place : ranking.places) columns.front().cells[place.run] = place.group;
  add("state", [](const Standing& run) { return std::string(choice_name(run.state)); });
  add("steps", steps_text);
  add("train loss",
      [](const Standing& run) { return run.training_loss ? loss_text(*run.training_loss) : ""; });
  add("eval loss", [](const Standing& run) {
    return score_text(run.result, run.result && run.result->step != run.steps);
  });
  add("best eval loss", [](const Standing& run) { return score_text(run.best, true); });
  add("eval accuracy", [](const Standing& run) {
    const std::optional<double> accuracy = run.accuracy();
    return accuracy ? accuracy_text(*accuracy) : "";
  });
  std::erase_if(columns,
                [](const Column& column) { return std::ranges::all_of(column.cells, &std::string::empty); });
  return columns;
}

Comparison comparison_of(const std::vector<Standing>& runs, const fs::path& page_folder) {
  const Ranking ranking = rank_runs(runs);
  std::vector<Column> columns = outcome_columns(runs, ranking);
  std::ranges::move(differing_settings(runs), std::back_inserter(columns));

  Comparison comparison{.notes = ranking.notes, .verdicts = ranking.verdicts};
  for (const Column& column : columns) comparison.columns.push_back(column.title);
  for (const Ranking::Place& place : ranking.places) {
    const Standing& run = runs[place.run];
    const fs::path report = run.folder / kReportFile;
    Comparison::Row row{.label = run.label,
                        .is_best = place.is_best,
                        .went_wrong = run.went_wrong() || (run.has_blown_up && !place.is_best),
                        .report = fs::exists(report) ? report.lexically_relative(page_folder) : "",
                        .series = run.series};
    for (const Column& column : columns) row.cells.push_back(column.cells[place.run]);
    comparison.rows.push_back(std::move(row));
  }
  return comparison;
}

}  // namespace

std::string compare_runs(const std::vector<fs::path>& runs, const fs::path& page) {
  const fs::path folder = real_path(fs::absolute(page).parent_path());
  const Comparison comparison = comparison_of(read_runs(runs), folder);
  const std::string html = comparison_page(comparison);
  make_folders(folder);
  if (fs::exists(fs::symlink_status(page)) && !is_comparison_page(page)) {
    info("{} may hold changes of yours, so it is kept as {}", page.string(),
         set_aside(folder / page.filename(), "kept").filename().string());
  }
  write_file_atomically(real_path(page), html + seal_of(html));
  return comparison_text(comparison);
}

bool is_comparison_page(const fs::path& path) {
  constexpr int64_t kLargest = int64_t{1} << 28;
  std::error_code absent;
  if (!fs::is_regular_file(path, absent) || fs::file_size(path) > kLargest) return false;
  const std::string text = read_file(path, kLargest);
  const size_t seal_size = seal_of("").size();
  return text.size() > seal_size &&
         text.ends_with(seal_of(std::string_view(text).substr(0, text.size() - seal_size)));
}

}  // namespace upcast
