#include "src/config/collector.h"

#include <algorithm>

#include "src/support/error.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr size_t kMaxDottedEntries = 5'000;
constexpr size_t kMaxSuggestions = 100;
constexpr std::string_view kSweep = "sweep";

YamlNode read_settings(const fs::path& file) {
  YamlNode root = parse_yaml(read_file(file, kMaxConfigBytes), file.string());
  if (root.kind != Kind::map && root.kind != Kind::null) {
    throw InputError("{}:{}: a config is a map of keys such as 'model:', but this is {}", file.string(),
                     root.line, root.describe());
  }
  return root;
}

}  // namespace

void Collector::add_file(const fs::path& file) {
  const YamlNode root = read_settings(file);
  file_ = file.string();
  base_ = fs::weakly_canonical(fs::absolute(file).parent_path());
  for (const YamlNode& member : root.items) add(member.key, member);
}

void Collector::add_override(const std::string& text) {
  file_.clear();
  origin_ = kCommandLine;
  base_ = fs::current_path();
  const size_t equals = text.find('=');
  if (equals == std::string::npos || equals == 0) {
    problems.push_back(fmt::format("{}: expected key=value; found {}.", kCommandLine, brief(text)));
    return;
  }
  const std::string name = text.substr(0, equals);
  const std::string value = text.substr(equals + 1);
  // The Python front end passes its dict and its keywords in these files, whatever their size.
  if (name == "@config" || name == "@overrides") {
    if (name == "@config") origin_ = "config";
    const YamlNode root = read_settings(value);
    for (const YamlNode& member : root.items) add(member.key, member);
    return;
  }
  try {
    // YAML reads a leading '*' as an alias, but an override has no anchors, so take it as a glob.
    add(name, value.starts_with('*') ? yaml_from_json(value) : parse_yaml(value, "the value of " + name));
  } catch (const InputError& error) {
    problems.push_back(fmt::format("{}: {}", kCommandLine, error.what()));
  }
}

void Collector::choose(const SweptKey& swept, size_t index) {
  file_.clear();
  origin_ = swept.list.origin;
  base_ = swept.list.base;
  add(swept.name, swept.list.value.items.at(index));
}

void Collector::add(const std::string& name, const YamlNode& value) {
  const std::string origin = file_.empty() ? origin_ : fmt::format("{}:{}", file_, value.line);
  if (lies_under(name, kSweep))
    return add_to_sweep(name.substr(std::min(name.size(), kSweep.size() + 1)), value, origin);
  if (find_key(keys_, name) != nullptr) {
    if (const auto first = assignments.find(name); first != assignments.end() && !file_.empty()) {
      problems.push_back(
          fmt::format("{}: {} is repeated: it is at {} too.", origin, name, first->second.origin));
    }
    assignments[name] = {value, origin, base_};
    return;
  }
  for (const Key& key : keys_) {
    if (key.field.is_map && lies_under(name, key.name)) {
      add_to_map(key.name, name.substr(key.name.size() + 1), value, origin);
      return;
    }
  }
  const auto member = std::ranges::find_if(keys_, [&](const Key& key) { return lies_under(key.name, name); });
  if (member == keys_.end()) {
    problems.push_back(fmt::format("{}: unknown key {}.{}", origin, yaml_from_json(name).describe(),
                                   problems.size() < kMaxSuggestions ? suggest_key(name, keys_) : ""));
  } else if (value.kind == Kind::map) {
    for (const YamlNode& item : value.items) add(name + "." + item.key, item);
  } else if (value.kind != Kind::null) {
    problems.push_back(fmt::format("{}: {} is a section with keys such as {}; found {}.", origin, name,
                                   member->name, value.describe()));
  } else if (file_.empty()) {
    std::erase_if(assignments, [&](const auto& entry) { return lies_under(entry.first, name); });
  }
}

// data.columns.prompt=source changes one entry and keeps the others.
void Collector::add_to_map(const std::string& name, const std::string& entry, YamlNode value,
                           const std::string& origin) {
  Assignment& map = assignments[name];
  if (map.value.kind != Kind::map) map.value = {.kind = Kind::map};
  if (map.value.items.size() >= kMaxDottedEntries) {
    throw InputError("{}: {} has more entries than the limit of {} for setting them one by one", origin, name,
                     kMaxDottedEntries);
  }
  map.origin = origin;
  value.key = entry;
  const auto old = std::ranges::find(map.value.items, entry, &YamlNode::key);
  (old == map.value.items.end() ? map.value.items.emplace_back() : *old) = std::move(value);
  std::erase_if(map.value.items,
                [&](const YamlNode& item) { return item.key == entry && item.kind == Kind::null; });
}

// `name` is empty for the whole of `sweep`. As with any map, the command line replaces all of it or one
// entry.
void Collector::add_to_sweep(const std::string& name, const YamlNode& value, const std::string& origin) {
  constexpr size_t kMaxSweptKeys = 100;
  const auto old = std::ranges::find(sweep, name, &SweptKey::name);
  if (name.empty() && file_.empty()) sweep.clear();
  if (value.kind == Kind::map) {
    for (const YamlNode& item : value.items)
      add(fmt::format("{}.{}{}{}", kSweep, name, name.empty() ? "" : ".", item.key), item);
  } else if (value.kind == Kind::null) {
    if (file_.empty())
      std::erase_if(sweep, [&](const SweptKey& swept) { return lies_under(swept.name, name); });
  } else if (name.empty() || lies_under(name, kSweep)) {
    problems.push_back(
        fmt::format("{}: sweep must be a map from keys to lists, such as {{optimizer.learning_rate: [1e-4, "
                    "3e-4]}}; found {}.",
                    origin, value.describe()));
  } else if (value.kind != Kind::list || value.items.empty()) {
    problems.push_back(fmt::format("{}: sweep: {} must be a list of one value or more; found {}.", origin,
                                   brief(name), value.describe()));
  } else if (old != sweep.end() && !file_.empty()) {
    problems.push_back(
        fmt::format("{}: sweep: {} is repeated: it is at {} too.", origin, brief(name), old->list.origin));
  } else if (sweep.size() >= kMaxSweptKeys) {
    throw InputError("{}: sweep has more keys than the limit of {}", origin, kMaxSweptKeys);
  } else {
    (old == sweep.end() ? sweep.emplace_back() : *old) = {name, {value, origin, base_}};
  }
}

}  // namespace upcast
