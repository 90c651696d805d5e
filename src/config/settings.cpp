#include "src/config/settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/config/schema.h"
#include "src/config/sources.h"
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

// Whether `key` is only for some types of adapter or objective, and the two settings differ in that type.
bool is_of_another_type(const Key& key, const Json& saved, const Json& current) {
  const std::string type = key.name.substr(0, key.name.find('.')) + ".type";
  return !key.type_names().empty() && value_or_null(saved, type) != value_or_null(current, type);
}

Json settings_where(Config config, const std::function<bool(const Key&)>& wanted) {
  Json settings = Json::object();
  for (const Key& key : schema(config)) {
    if (wanted(key) && key.applies_to(config)) settings[key.name] = key.field.get();
  }
  return settings;
}

std::string shares_text(const Json& sources) {
  std::vector<double> shares = recorded_shares(sources);
  for (double& share : shares) share *= 100;
  return shares.empty() ? "those of their sizes" : fmt::format("{:.4g}%", fmt::join(shares, "% + "));
}

Assignment assignment_of(const Json& value, std::string_view source) {
  return {yaml_from_json(value), std::string(source), "/"};
}

// Throws InputError for each key that `concerns` selects and that the user set to
// another value than `adopted`.
void refuse_conflicts(Config config, Config adopted, std::string_view source,
                      const std::function<bool(const Key&)>& concerns) {
  const std::vector<Key> ours = schema(config);
  const std::vector<Key> theirs = schema(adopted);
  std::vector<std::string> problems;
  for (size_t i = 0; i < ours.size(); ++i) {
    const Key& key = ours[i];
    const auto origin = config.set_at.find(key.name);
    if (origin == config.set_at.end() || !concerns(key)) continue;
    if (!key.applies_to(adopted)) {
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
  return settings_where(config, &Key::is_recorded);
}

Json lasting_settings(const Config& config) {
  return settings_where(config, [](const Key& key) { return key.role != KeyRole::command; });
}

Json command_settings(const Config& config) {
  return settings_where(config, [](const Key& key) { return key.role == KeyRole::command; });
}

bool change_allowed(const std::vector<std::string>& allow_changes, std::string_view key) {
  return std::ranges::any_of(allow_changes, [&](const std::string& name) { return lies_under(key, name); });
}

std::vector<Change> changed_settings(const Json& saved, const Json& current) {
  Config defaults;
  std::vector<Change> changes;
  for (const Key& key : schema(defaults)) {
    if (!current.contains(key.name) || (!saved.contains(key.name) && is_of_another_type(key, saved, current)))
      continue;
    // A key that is newer than the checkpoint had its default.
    const Json before = saved.contains(key.name) ? saved[key.name] : key.field.get();
    const Json& now = current[key.name];
    if (key.name == "data.train" && recorded_shares(before) != recorded_shares(now)) {
      changes.push_back({key.name, fmt::format("the sources' shares were {}, now {}", shares_text(before),
                                               shares_text(now))});
    }
    // It is null under train.global_batch_tokens, whose change says it all.
    if (key.name == "train.global_batch_size" && (before.is_null() || now.is_null())) continue;
    // Skip paths. data.eval is a path too, except when it is a number: the fraction of
    // data.train to hold out.
    if (key.role == KeyRole::location && !before.is_number() && !now.is_number()) continue;
    if (before != now)
      changes.push_back({key.name, fmt::format("was {}, now {}", yaml_text(before), yaml_text(now))});
  }
  return changes;
}

Config with_recorded_settings(const Config& config, const Json& saved, std::string_view source) {
  Config given = config;
  // With precision.compute=auto, keep the type that the run resolved it to.
  if (given.precision.compute == ComputeChoice::automatic) given.named.erase("precision.compute");
  const std::vector<Key> keys = schema(given);
  const bool other_type = given.named.contains("adapter.type") &&
                          Json(choice_name(given.adapter.type)) != value_or_null(saved, "adapter.type");
  const bool other_objective =
      given.named.contains("objective.type") &&
      Json(choice_name(given.objective.type)) != value_or_null(saved, "objective.type");
  Assignments assignments;
  for (const Key& key : keys) {
    if (key.is_recorded() && !given.named.contains(key.name)) {
      const bool is_replaced =
          (other_type && key.name.starts_with(kAdapter)) || (other_objective && !key.objectives.empty());
      if (saved.contains(key.name) && !is_replaced)
        assignments[key.name] = assignment_of(saved[key.name], source);
    } else if (key.applies_to(given) || given.set_at.contains(key.name)) {
      const auto origin = given.set_at.find(key.name);
      assignments[key.name] =
          assignment_of(key.field.get(), origin == given.set_at.end() ? source : origin->second);
    }
  }
  // Its default depends on adapter.type, which may come from `saved`.
  if (!given.named.contains("merge.after_training")) assignments.erase("merge.after_training");
  Config resolved{.set_at = config.set_at, .named = config.named};
  raise_problems(assign(resolved, assignments));
  return resolved;
}

Config with_trained_settings(Config config, const Json& saved, std::string_view source) {
  const auto is_trained = [](const Key& key) {
    return key.role == KeyRole::result && (lies_under(key.name, "model") || lies_under(key.name, "adapter"));
  };
  for (const Key& key : schema(config)) {
    // Prefer `saved`, the chosen step's settings, to the run's config.yaml, which has those
    // of its latest launch.
    if (is_trained(key) || (key.role == KeyRole::result && !config.set_at.contains(key.name)))
      config.named.erase(key.name);
  }
  Config trained = with_recorded_settings(config, saved, source);
  refuse_conflicts(config, trained, source, is_trained);
  return trained;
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

void leave_out_score_head(AdapterConfig& adapter) {
  for (const char* name : {"score", "classifier"}) std::erase(adapter.modules_to_save, name);
}

Json adapter_settings(const AdapterConfig& adapter) {
  Config config{.adapter = adapter};
  Json settings = Json::object();
  for (const Key& key : schema(config)) {
    if (is_shared_with_peft(key) && key.applies_to(config)) {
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
