#include "src/run/differences.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "src/config/schema.h"
#include "src/config/settings.h"
#include "src/support/hash.h"
#include "src/support/utf8.h"

namespace upcast {
namespace {

// The last `count` parts of a path.
fs::path tail_of(const fs::path& path, size_t count) {
  const std::vector<fs::path> parts(path.begin(), path.end());
  fs::path tail;
  for (const fs::path& part : std::span(parts).last(std::min(count, parts.size()))) tail /= part;
  return tail;
}

// The shortest end of `path` that none of the others has.
std::string distinct_tail(const fs::path& path, const std::set<fs::path>& all) {
  for (size_t count = 1;; ++count) {
    const fs::path tail = tail_of(path, count);
    const auto shares_it = [&](const fs::path& other) {
      return other != path && tail_of(other, count) == tail;
    };
    if (tail == path || std::ranges::none_of(all, shares_it)) return tail.string();
  }
}

Json settings_of(const Standing& run) {
  if (run.state == RunState::not_started) return Json::object();
  Config config = run.config;
  Json settings = run.config_is_as_written ? result_settings(config) : run.scored_settings;
  for (const Key& key : schema(config)) {
    const bool is_place = key.name == "output" || key.name.ends_with(".output") || key.name == "cache_dir";
    if (key.role == KeyRole::neutral && !is_place) settings[key.name] = key.field.get();
  }
  return settings;
}

// The paths that the value of a location consists of. None for a Hub id, a share or null.
std::vector<fs::path> paths_in(const Json& value) {
  std::vector<fs::path> paths;
  for (const Json& item : value) {  // a single value is its own only item
    if (!item.is_string() || !item.get<std::string>().starts_with('/')) return {};
    paths.emplace_back(item.get<std::string>());
  }
  return paths;
}

// A hash keeps long values apart that differ only after the cut.
std::string shortened(const std::string& text) {
  constexpr size_t kKeptBytes = 48;
  if (text.size() <= kKeptBytes + 12) return text;
  std::string start;
  for (std::string_view rest = text; start.size() < kKeptBytes;) start += take_character(rest).bytes;
  return fmt::format("{}... #{}", start, hash_hex(text).substr(0, 6));
}

Column column_of(const Key& key, const std::vector<Json>& settings) {
  const auto paths_of = [&](const Json& own) {
    return key.role == KeyRole::location ? paths_in(own.value(key.name, Json())) : std::vector<fs::path>();
  };
  std::set<fs::path> all_paths;
  for (const Json& own : settings)
    std::ranges::move(paths_of(own), std::inserter(all_paths, all_paths.end()));

  Column column{key.name};
  for (const Json& own : settings) {
    std::vector<std::string> words;
    for (const fs::path& path : paths_of(own)) words.push_back(distinct_tail(path, all_paths));
    if (words.empty() && own.contains(key.name)) words.push_back(yaml_text(own[key.name]));
    column.cells.push_back(shortened(fmt::to_string(fmt::join(words, ", "))));
  }
  return column;
}

}  // namespace

std::vector<std::string> distinct_labels(const std::vector<fs::path>& folders) {
  std::vector<fs::path> paths;
  for (const fs::path& folder : folders) {
    // A symbolic link keeps the name that the user knows it by.
    const fs::path named = (fs::absolute(folder) / "").lexically_normal().parent_path();
    paths.push_back(real_path(named) == real_path(folder) ? named : real_path(folder));
  }
  const std::set<fs::path> all(paths.begin(), paths.end());
  std::vector<std::string> labels;
  labels.reserve(paths.size());
  for (const fs::path& path : paths) labels.push_back(distinct_tail(path, all));
  return labels;
}

std::vector<Column> differing_settings(const std::vector<Standing>& runs) {
  std::vector<Json> settings;
  settings.reserve(runs.size());
  for (const Standing& run : runs) settings.push_back(settings_of(run));

  Config defaults;
  std::vector<Column> columns;
  for (const Key& key : schema(defaults)) {
    std::set<std::string> values;
    for (const Json& own : settings) {
      if (own.contains(key.name)) values.insert(yaml_text(own[key.name]));
    }
    if (values.size() > 1) columns.push_back(column_of(key, settings));
  }
  return columns;
}

}  // namespace upcast
