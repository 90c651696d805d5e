// upcast compare: prints a table of runs, and writes a page with their curves. It changes nothing in the
// runs.
#include <unistd.h>

#include <algorithm>

#include "dist/together.h"
#include "src/cli/commands.h"
#include "src/run/compare.h"
#include "src/run/standing.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// The run that `word` names, or the runs in the folder that it names.
std::vector<fs::path> runs_named_by(const std::string& word) {
  std::error_code error;
  const fs::directory_iterator entries(word, error);
  if (error == std::errc::no_such_file_or_directory) {
    throw InputError("'{}' does not exist{}", word,
                     word.find('=') == std::string::npos
                         ? ""
                         : ". `upcast compare` takes folders and no settings; --output FILE places the page");
  }
  if (error == std::errc::not_a_directory)
    throw InputError("'{}' is not a folder. Name the output folder of a run or of a sweep", word);
  if (error) throw InputError("cannot read '{}': {}", word, error.message());
  if (holds_run(word)) return {word};

  std::vector<fs::path> runs;
  for (const fs::directory_entry& entry : entries) {
    if (!entry.is_directory(error)) continue;
    if (::access(entry.path().c_str(), R_OK | X_OK) != 0) {
      warn("{} cannot be read, so it is left out", entry.path().string());
    } else if (holds_run(entry.path())) {
      runs.push_back(entry.path());
    }
  }
  if (runs.empty()) {
    throw InputError(
        "'{}' is not a run, and holds none: a run's folder has the config.yaml that `upcast train` wrote, or "
        "checkpoints",
        word);
  }
  std::ranges::sort(runs);
  return runs;
}

fs::path default_page(const std::vector<std::string>& words, const std::vector<fs::path>& runs) {
  if (words.size() == 1 && !holds_run(words.front())) return fs::path(words.front()) / kComparisonFile;
  for (const fs::path& run : runs) {
    if (is_within(fs::current_path(), run)) return real_path(run).parent_path() / kComparisonFile;
  }
  return kComparisonFile;
}

void require_room(const fs::path& page, const std::vector<fs::path>& runs) {
  const auto refuse = [&](std::string_view why) {
    throw InputError("the page cannot go to {}: {}. Name another file with --output", page.string(), why);
  };
  std::error_code error;
  const fs::file_status status = fs::symlink_status(page, error);
  if (!fs::status_known(status)) refuse(error.message());
  if (!page.has_filename() || fs::is_directory(page, error)) refuse("that is a folder");
  if (fs::exists(status) && !is_comparison_page(page))
    refuse("that file exists, and is not a comparison as Upcast wrote it");
  for (const fs::path& run : runs) {
    if (is_within(page, run)) refuse(fmt::format("that is inside the run {}", run.string()));
  }
  fs::path folder = real_path(page).parent_path();
  while (!fs::exists(folder)) folder = folder.parent_path();
  if (!fs::is_directory(folder) || !can_write_in(folder))
    refuse(fmt::format("{} is not a folder that can be written to", folder.string()));
}

void compare(const Arguments& arguments) {
  std::vector<std::string> words = arguments.folders;
  std::erase_if(words, is_comparison_page);  // which SWEEP/* brings along
  if (words.empty())
    throw InputError("name the runs to compare: upcast compare RUN_DIR..., or a folder that holds runs");
  std::vector<fs::path> runs;
  for (const std::string& word : words) std::ranges::move(runs_named_by(word), std::back_inserter(runs));

  const auto given = arguments.options.find("output");
  const fs::path page =
      given == arguments.options.end() ? default_page(words, runs) : fs::path(given->second);
  require_room(page, runs);
  const std::string table = compare_runs(runs, page);
  info("The curves are in {}", page.string());
  fmt::print("{}", table);
}

}  // namespace

int compare_command(dist::Job& job, const Arguments& arguments) {
  dist::on_rank_zero(job, "comparing the runs", [&] {
    compare(arguments);
    return "";
  });
  return kExitFinished;
}

}  // namespace upcast
