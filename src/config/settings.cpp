#include "src/config/settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/config/schema.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr std::string_view kAdapter = "adapter.";

// Two adapter keys are Upcast's own, and have no place in adapter_config.json.
bool is_shared_with_peft(const Key& key) {
  return key.name.starts_with(kAdapter) && key.name != "adapter.init_from" &&
         key.name != "adapter.autocast_adapter_dtype";
}

Json value_or_null(const Json& settings, const std::string& name) {
  return settings.contains(name) ? settings[name] : Json();
}

Assignment assignment_of(const Json& value, std::string_view source) {
  return {yaml_from_json(value), std::string(source), "/"};
}

// Refuses each key, among those that `concerns`, that the user set and `adopted` has otherwise.
void refuse_conflicts(Config config, Config adopted, std::string_view source,
                      const std::function<bool(const Key&)>& concerns) {
  const std::vector<Key> ours = schema(config);
  const std::vector<Key> theirs = schema(adopted);
  std::vector<std::string> problems;
  for (size_t i = 0; i < ours.size(); ++i) {
    const Key& key = ours[i];
    const auto origin = config.set_at.find(key.name);
    if (origin == config.set_at.end() || !concerns(key)) continue;
    if (!key.applies_to(adopted.adapter.type)) {
      problems.push_back(fmt::format("{}: {} is a key of {}, but {} is of type {}. Remove it.",
                                     origin->second, key.name, key.type_names(), source,
                                     choice_name(adopted.adapter.type)));
    } else if (key.field.get() != theirs[i].field.get()) {
      problems.push_back(fmt::format("{}: {} is {}, but {} has {}. Remove the setting, or make it the same.",
                                     origin->second, key.name, yaml_text(key.field.get()), source,
                                     yaml_text(theirs[i].field.get())));
    }
  }
  raise_problems(problems);
}

}  // namespace

Json result_settings(const Config& config) {
  Config copy = config;
  Json settings = Json::object();
  for (const Key& key : schema(copy)) {
    if (key.role != KeyRole::neutral && key.applies_to(copy.adapter.type))
      settings[key.name] = key.field.get();
  }
  return settings;
}

bool change_allowed(const std::vector<std::string>& allow_changes, std::string_view key) {
  return std::ranges::any_of(allow_changes, [&](const std::string& name) { return lies_under(key, name); });
}

std::vector<std::string> changed_settings(const Json& saved, const Json& current,
                                          const std::vector<std::string>& allow_changes) {
  Config defaults;
  const bool same_type = value_or_null(saved, "adapter.type") == value_or_null(current, "adapter.type");
  std::vector<std::string> lines;
  for (const Key& key : schema(defaults)) {
    if (!current.contains(key.name) || change_allowed(allow_changes, key.name)) continue;
    if (!saved.contains(key.name) && !same_type) continue;
    // A key that is newer than the checkpoint had its default.
    const Json before = saved.contains(key.name) ? saved[key.name] : key.field.get();
    const Json& now = current[key.name];
    // A number in a location is the share of the training data that is held out.
    if (key.role == KeyRole::location && !before.is_number() && !now.is_number()) continue;
    if (before != now)
      lines.push_back(fmt::format("{}: was {}, now {}", key.name, yaml_text(before), yaml_text(now)));
  }
  return lines;
}

void adopt_trained_settings(Config& config, const Json& saved, std::string_view source) {
  const auto is_trained = [](const Key& key) {
    return lies_under(key.name, "model") || lies_under(key.name, "adapter");
  };
  Config trained;
  Assignments assignments;
  for (const Key& key : schema(trained)) {
    if (is_trained(key)) assignments[key.name] = assignment_of(value_or_null(saved, key.name), source);
  }
  raise_problems(assign(trained, assignments));
  refuse_conflicts(config, trained, source,
                   [&](const Key& key) { return is_trained(key) && key.role == KeyRole::result; });

  if (!config.model.path.empty()) {
    trained.model.path = config.model.path;
    trained.model.revision = config.model.revision;
  }
  if (!config.model.tokenizer.empty()) trained.model.tokenizer = config.model.tokenizer;
  config.model = std::move(trained.model);
  config.adapter = std::move(trained.adapter);
}

void adopt_adapter(Config& config, const AdapterConfig& adapter, std::string_view source) {
  Config adopted = config;
  adopted.adapter = adapter;
  adopted.adapter.init_from = config.adapter.init_from;
  adopted.adapter.autocast_adapter_dtype = config.adapter.autocast_adapter_dtype;
  if (config.set_at.contains("adapter.target_modules") && config.adapter.target_modules.all_linear &&
      !adapter.target_modules.names.empty() && adapter.layers_to_transform.empty()) {
    adopted.adapter.target_modules = config.adapter.target_modules;
  }
  refuse_conflicts(config, adopted, source, is_shared_with_peft);
  config = std::move(adopted);
}

Json adapter_settings(const AdapterConfig& adapter) {
  Config config{.adapter = adapter};
  Json settings = Json::object();
  for (const Key& key : schema(config)) {
    if (is_shared_with_peft(key) && key.applies_to(adapter.type)) {
      settings[key.name.substr(kAdapter.size())] = key.field.get();
    }
  }
  return settings;
}

AdapterConfig parse_adapter_settings(const Json& settings, std::string_view source) {
  Assignments assignments;
  for (const auto& member : settings.items()) {
    assignments[std::string(kAdapter) + member.key()] = assignment_of(member.value(), source);
  }
  Config config;
  raise_problems(assign(config, assignments));
  return config.adapter;
}

}  // namespace upcast
