// Collects the values of the config file and the command line, and fills in the defaults.
#include "src/config/config.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "src/config/schema.h"
#include "src/support/error.h"
#include "src/support/utf8.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr size_t kMaxDottedEntries = 5'000;
constexpr size_t kMaxSuggestions = 100;
constexpr const char* kCommandLine = "command line";

// Flattens sections into dotted keys.
class Collector {
 public:
  explicit Collector(const std::vector<Key>& keys) : keys_(keys) {}
  Assignments assignments;
  std::vector<std::string> problems;

  void add_file(const fs::path& file) {
    const YamlNode root = parse_yaml(read_file(file, kMaxConfigBytes), file.string());
    if (root.kind != Kind::map && root.kind != Kind::null) {
      throw InputError("{}:{}: a config is a map of keys such as 'model:', but this is {}", file.string(),
                       root.line, root.describe());
    }
    file_ = file.string();
    base_ = fs::weakly_canonical(fs::absolute(file).parent_path());
    for (const YamlNode& member : root.items) add(member.key, member);
  }

  void add_override(const std::string& text) {
    file_.clear();
    base_ = fs::current_path();
    const size_t equals = text.find('=');
    if (equals == std::string::npos || equals == 0) {
      problems.push_back(fmt::format("{}: expected key=value; found {}.", kCommandLine, brief(text)));
      return;
    }
    const std::string name = text.substr(0, equals);
    const std::string value = text.substr(equals + 1);
    try {
      // YAML reads a leading '*' as an alias, but an override has no anchors, so take it as a glob.
      add(name, value.starts_with('*') ? yaml_from_json(value) : parse_yaml(value, "the value of " + name));
    } catch (const InputError& error) {
      problems.push_back(fmt::format("{}: {}", kCommandLine, error.what()));
    }
  }

 private:
  void add(const std::string& name, const YamlNode& value) {
    const std::string origin = file_.empty() ? kCommandLine : fmt::format("{}:{}", file_, value.line);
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
    const auto member =
        std::ranges::find_if(keys_, [&](const Key& key) { return lies_under(key.name, name); });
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
  void add_to_map(const std::string& name, const std::string& entry, YamlNode value,
                  const std::string& origin) {
    Assignment& map = assignments[name];
    if (map.value.kind != Kind::map) map.value = {.kind = Kind::map};
    if (map.value.items.size() >= kMaxDottedEntries) {
      throw InputError("{}: {} has more entries than the limit of {} for setting them one by one", origin,
                       name, kMaxDottedEntries);
    }
    map.origin = origin;
    value.key = entry;
    const auto old = std::ranges::find(map.value.items, entry, &YamlNode::key);
    (old == map.value.items.end() ? map.value.items.emplace_back() : *old) = std::move(value);
    std::erase_if(map.value.items,
                  [&](const YamlNode& item) { return item.key == entry && item.kind == Kind::null; });
  }

  const std::vector<Key>& keys_;
  std::string file_;  // empty while reading the command line
  fs::path base_;
};

// A resolved config spells out OUTPUT/merged and OUTPUT/adapter, which should still follow the output when
// that is changed.
void forget_default_folders(Assignments& assignments) {
  const auto output = assignments.find("output");
  if (output == assignments.end()) return;
  for (const auto& [key, name] : {std::pair{"merge.output", "/merged"}, {"export.output", "/adapter"}}) {
    const auto found = assignments.find(key);
    if (found != assignments.end() && found->second.value.text == output->second.value.text + name)
      assignments.erase(found);
  }
}

// The settings are recorded in JSON and YAML, which hold only Unicode. The YAML parser has checked the user's
// text, but a relative path may have been resolved against a folder whose name is not UTF-8.
void require_utf8(const std::vector<Key>& keys) {
  for (const Key& key : keys) {
    for (const Json& value : key.field.get()) {
      if (!value.is_string() || is_utf8(value.get_ref<const std::string&>())) continue;
      throw InputError("{} is {}, which is not UTF-8. Rename that folder, or give a path outside it",
                       key.name, value.get_ref<const std::string&>());
    }
  }
}

// The run folder, if `target` is a folder or the config.yaml of a run that has started.
std::optional<fs::path> run_named_by(const fs::path& target) {
  std::error_code ignored;
  if (fs::is_directory(target, ignored)) return target;
  fs::path folder = fs::absolute(target).parent_path();
  const bool has_started =
      fs::exists(folder / "metrics.jsonl", ignored) || fs::exists(folder / "checkpoints", ignored);
  if (target.filename() == "config.yaml" && has_started && has_run_config(folder)) return folder;
  return std::nullopt;
}

}  // namespace

fs::path default_cache_dir(const fs::path& output) {
  for (const auto& [variable, below] :
       {std::pair{"UPCAST_CACHE", ""}, {"XDG_CACHE_HOME", "/upcast"}, {"HOME", "/.cache/upcast"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return fs::absolute(std::string(folder) + below);
  }
  return output / "cache";
}

bool has_run_config(const fs::path& folder) {
  Config config;
  const std::vector<Key> keys = schema(config);
  Collector collector(keys);
  try {
    collector.add_file(folder / "config.yaml");
  } catch (const InputError&) {
    return false;
  }
  return std::ranges::all_of(std::array{"output", "cache_dir", "model.revision", "parallel.kernels",
                                        "checkpoint.save_base", "merge.base"},
                             [&](const char* key) { return collector.assignments.contains(key); });
}

bool Config::on_command_line(const std::string& key) const {
  const auto found = set_at.find(key);
  return found != set_at.end() && found->second == kCommandLine;
}

Config load_config(const std::string& target, const std::vector<std::string>& overrides) {
  Config config;
  const std::vector<Key> keys = schema(config);
  Collector collector(keys);
  Assignments& assignments = collector.assignments;

  const std::optional<fs::path> run = target.empty() ? std::nullopt : run_named_by(target);
  if (run) {
    const fs::path file = *run / "config.yaml";
    if (std::error_code ignored; !fs::exists(file, ignored)) {
      throw InputError(
          "{} is not a run folder: it has no config.yaml. Give a YAML file or a run's output folder; a model "
          "goes in model.path=, and a checkpoint in checkpoint.from=",
          target);
    }
    collector.add_file(file);
  } else if (!target.empty()) {
    collector.add_file(target);
  }
  forget_default_folders(assignments);
  if (run) {
    assignments["output"] = {yaml_from_json(run->string()), target, fs::current_path()};
    for (const Key& key : keys) {
      if (key.role == KeyRole::command) assignments.erase(key.name);
    }
  }
  for (const std::string& text : overrides) collector.add_override(text);

  std::vector<std::string> problems = std::move(collector.problems);
  for (std::string& problem : assign(config, assignments)) problems.push_back(std::move(problem));
  raise_problems(problems);

  for (const auto& [name, assignment] : assignments) {
    config.named.insert(name);
    const bool by_user = !run || assignment.origin == kCommandLine;
    if (by_user && assignment.value.kind != Kind::null) config.set_at[name] = assignment.origin;
  }
  if (config.output.empty()) {
    config.output = fs::current_path() / "runs" / (target.empty() ? "run" : fs::path(target).stem());
  }
  if (config.cache_dir.empty()) config.cache_dir = default_cache_dir(config.output);
  if (config.merge.output.empty()) config.merge.output = config.output / "merged";
  if (config.export_adapter.output.empty()) config.export_adapter.output = config.output / "adapter";
  require_utf8(keys);
  return config;
}

void require_key(const Config& config, std::string_view key) {
  Config copy = config;
  const std::vector<Key> keys = schema(copy);
  const Key* found = find_key(keys, key);
  if (found == nullptr) throw std::logic_error(fmt::format("there is no key {}", key));
  if (!found->field.get().is_null()) return;
  throw InputError("{0} is required: {1}. Set it in the config file, or add {0}=... to the command", key,
                   found->field.type);
}

}  // namespace upcast
