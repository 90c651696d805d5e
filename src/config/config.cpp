// Makes a Config of the values of the config file and the command line, and fills in the defaults.
#include "src/config/config.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "src/config/sweep.h"
#include "src/support/error.h"
#include "src/support/utf8.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;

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

// Data that Python held in memory is kept in OUTPUT/inputs, and moves with the run's folder.
void follow_inputs(YamlNode& node, const std::string& old_output, const fs::path& run) {
  for (YamlNode& item : node.items) follow_inputs(item, old_output, run);
  if (!node.text.starts_with(old_output + "/inputs/")) return;
  const fs::path moved = fs::absolute(run) / fs::path(node.text).lexically_relative(old_output);
  if (std::error_code ignored; fs::exists(moved, ignored)) node.text = moved.string();
}

// The settings are recorded in JSON and YAML, which hold only Unicode. The YAML parser has checked the user's
// text, but a relative path may have been resolved against a folder whose name is not UTF-8.
void require_utf8(const std::vector<Key>& keys) {
  for (const Key& key : keys) {
    for (const Json& value : key.field.get().flatten()) {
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

// A batch is sized by one of two keys. One that the user sets takes the place of the other, whether that is
// in a run's record or, for the command line, in the config file.
void settle_batch_size(Config& config) {
  const std::string size = "train.global_batch_size";
  const std::string tokens = "train.global_batch_tokens";
  if (!config.set_at.contains(size)) return;
  if (config.set_at.contains(tokens) && config.on_command_line(size) == config.on_command_line(tokens)) {
    throw InputError("{}: {} takes the place of {}, which is set too, at {}. Remove one of them.",
                     config.set_at[tokens], tokens, size, config.set_at[size]);
  }
  if (config.set_at.contains(tokens) && config.on_command_line(tokens)) return;
  config.train.global_batch_tokens.reset();
  config.named.insert(tokens);
}

Config config_of(const Collector& collected, const std::string& target, bool target_is_run) {
  Config config;
  std::vector<std::string> problems = collected.problems;
  for (std::string& problem : assign(config, collected.assignments)) problems.push_back(std::move(problem));
  raise_problems(problems);

  for (const auto& [name, assignment] : collected.assignments) {
    config.named.insert(name);
    const bool by_user = !target_is_run || assignment.origin == kCommandLine;
    if (by_user && assignment.value.kind != Kind::null) config.set_at[name] = assignment.origin;
  }
  settle_batch_size(config);
  if (config.output.empty()) {
    config.output = fs::current_path() / "runs" / (target.empty() ? "run" : fs::path(target).stem());
  }
  if (config.cache_dir.empty()) config.cache_dir = default_cache_dir(config.output);
  if (config.merge.output.empty()) config.merge.output = config.output / "merged";
  if (config.export_adapter.output.empty()) config.export_adapter.output = config.output / "adapter";
  require_utf8(schema(config));
  return config;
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
  Config unused;
  const std::vector<Key> keys = schema(unused);
  Collector collector(keys);
  Assignments& assignments = collector.assignments;

  const std::optional<fs::path> run = target.empty() ? std::nullopt : run_named_by(target);
  if (run) {
    const fs::path file = *run / "config.yaml";
    if (std::error_code ignored; !fs::exists(file, ignored)) {
      throw InputError(
          "{} is not a run folder: it has no config.yaml. Give a YAML file or a run's output folder; a model "
          "goes in model.path=, and a checkpoint in checkpoint.from=. A sweep's runs are the folders inside "
          "its "
          "output, and its YAML file resumes them all",
          target);
    }
    collector.add_file(file);
  } else if (!target.empty()) {
    collector.add_file(target);
  }
  forget_default_folders(assignments);
  if (run) {
    if (const std::string old_output = assignments["output"].value.text; !old_output.empty()) {
      for (auto& [key, assignment] : assignments) follow_inputs(assignment.value, old_output, *run);
    }
    assignments["output"] = {yaml_from_json(run->string()), target, fs::current_path()};
    for (const Key& key : keys) {
      if (key.role == KeyRole::command) assignments.erase(key.name);
    }
  }
  for (const std::string& text : overrides) {
    collector.add_override(text);
    if (text.starts_with("@config=")) forget_default_folders(assignments);
  }

  const auto resolve = [&](const Collector& collected) {
    return config_of(collected, target, run.has_value());
  };
  return collector.sweep.empty() ? resolve(collector) : expand_sweep(collector, keys, resolve);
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
