#include "src/data/data_files.h"

#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/support/signals.h"

namespace upcast {
namespace {

constexpr std::string_view kWildcards = "*?[{";

bool has_wildcard(std::string_view text) {
  return text.find_first_of(kWildcards) != std::string_view::npos;
}

// In hf://datasets/OWNER/NAME?split=train, the mark opens the arguments of a split.
bool is_hub_glob(std::string_view address) {
  constexpr int kSlashesBeforePath = 4;
  const std::string_view head = address.substr(0, address.find('?'));
  return std::ranges::count(head, '/') > kSlashesBeforePath && has_wildcard(address);
}

std::string stamp_of(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return fmt::format("{} {} {}.{}", status.st_ino, status.st_size, status.st_ctim.tv_sec,
                     status.st_ctim.tv_nsec);
}

// The longest prefix of `pattern` that is an existing folder. Wildcard characters in it are taken literally.
fs::path leading_folder(const fs::path& pattern) {
  std::error_code ignored;
  fs::path folder = pattern.parent_path();
  while (folder.has_relative_path() && !fs::is_directory(folder, ignored)) folder = folder.parent_path();
  return folder;
}

// In byte order, whatever the locale.
std::vector<std::string> matching_files(const fs::path& folder, const std::string& rest) {
  std::string pattern;
  for (const char character : folder.string()) {
    if (std::string_view("\\*?[]{},").find(character) != std::string_view::npos) pattern += '\\';
    pattern += character;
  }
  glob_t found{};
  std::vector<std::string> paths;
  if (glob((fs::path(pattern) / rest).c_str(), GLOB_NOSORT | GLOB_BRACE, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  std::erase_if(paths, [](const std::string& path) { return fs::is_directory(path); });
  std::ranges::sort(paths);
  return paths;
}

struct Matches {
  std::vector<std::string> files;
  bool by_glob = false;
};

Matches expand(Python& python, const std::string& key, const std::string& pattern) {
  if (pattern.starts_with("hf://")) {
    return {python.run({{"task", "fetch_data"}, {"address", pattern}}).get<std::vector<std::string>>(),
            is_hub_glob(pattern)};
  }
  std::error_code ignored;
  const fs::file_status status = fs::status(pattern, ignored);
  if (fs::is_regular_file(status)) return {{pattern}};
  if (fs::is_directory(status)) {
    throw InputError("{}: {} is a folder. Name its files, with a glob such as {}.", key, pattern,
                     (fs::path(pattern) / "*.jsonl").string());
  }
  if (fs::exists(status))
    throw InputError("{}: {} is not a regular file. Save the data to one.", key, pattern);
  const fs::path folder = leading_folder(pattern);
  const std::string rest = fs::path(pattern).lexically_relative(folder).string();
  if (rest.find("**") != std::string::npos)
    throw InputError("{}: the glob {} uses **. Write one * for each level of folders.", key, pattern);
  std::vector<std::string> files = matching_files(folder, rest);
  if (files.empty())
    throw InputError("{}: {} {}.", key, pattern, has_wildcard(rest) ? "matches no file" : "does not exist");
  return {std::move(files), true};
}

std::string lower_name(const std::string& path) {
  std::string name = fs::path(path).filename().string();
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name;
}

// Any text file is valid training data, so a README that a glob matches would be trained on unnoticed. Refuse
// such files, unless the glob spells out their extension.
void refuse_stray_notes(const std::string& key, const std::string& pattern,
                        const std::vector<std::string>& files) {
  const auto holds_records = [](const std::string& file) {
    return std::ranges::any_of(
        std::array{".json", ".ndjson", ".csv", ".tsv", ".parquet"},
        [name = lower_name(file)](const char* ending) { return name.find(ending) != std::string::npos; });
  };
  const bool beside_records = std::ranges::any_of(files, holds_records);
  for (const std::string& file : files) {
    const fs::path name = lower_name(file);
    const std::string ending = name.extension().string();
    if (ending != ".md" && ending != ".txt") continue;
    const bool is_note = beside_records || (files.size() > 1 && name.stem() == "readme");
    if (!is_note || holds_records(file) || lower_name(pattern).find(ending.substr(1)) != std::string::npos)
      continue;
    throw InputError(
        "{}: the glob {} also matches {}, which looks like a note beside the data. Narrow the glob, as in "
        "*.jsonl, and name that file by itself if it is data too.",
        key, pattern, file);
  }
}

}  // namespace

bool DataFile::has_changed() const {
  // Check both: the stamp misses a write within one tick of the file system's clock, and the hash misses a
  // change that was undone.
  return stamp_of(path) != stamp || hash_file(path, obey_stop_signal) != hash;
}

std::vector<DataFile> find_data_files(Python& python, const std::string& key,
                                      const std::vector<std::string>& patterns,
                                      const std::vector<DataFile>& evaluation) {
  std::vector<DataFile> found;
  for (const std::string& pattern : patterns) {
    const auto [files, by_glob] = expand(python, key, pattern);
    if (by_glob) refuse_stray_notes(key, pattern, files);
    for (const std::string& path : files) {
      DataFile file{path, stamp_of(path), hash_file(path, obey_stop_signal), by_glob};
      if (by_glob && std::ranges::find(evaluation, file.hash, &DataFile::hash) != evaluation.end()) {
        info("{}: leaving out {}, which is evaluation data", key, path);
      } else {
        found.push_back(std::move(file));
      }
    }
  }
  if (found.empty() && !patterns.empty()) {
    throw InputError(
        "{}: every file that it matches is evaluation data. "
        "Narrow data.eval, or give it a fraction to hold out.",
        key);
  }
  return found;
}

}  // namespace upcast
