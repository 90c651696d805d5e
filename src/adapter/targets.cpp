#include "src/adapter/targets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "src/config/peft_patterns.h"
#include "src/support/error.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

bool listed(const std::string& name, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return matches_suffix(name, pattern); });
}

// Unlike the other lists, modules_to_save needs no dot before a suffix: "norm" fits "input_layernorm".
bool within_saved(const std::string& module, const std::string& pattern) {
  return (module + ".").find(pattern + ".") != std::string::npos;
}

// A layer declares its router, and then its experts' two parameters. Empty for a model without experts.
std::string hint_on_experts(const std::vector<std::string>& parameters) {
  const auto in_layer = [](const std::string& name) {
    constexpr std::string_view kLayers = "layers.";
    return name.substr(name.find('.', name.find(kLayers) + kLayers.size()) + 1);
  };
  const auto up =
      std::ranges::find_if(parameters, [](const std::string& name) { return name.ends_with("up_proj"); });
  if (up == parameters.end() || up == parameters.begin()) return "";
  return fmt::format(
      " Experts and routers are adapted through adapter.target_parameters: [{}, {}.down_proj, {}].",
      in_layer(*up), parent_name(in_layer(*up)), in_layer(*std::prev(up)));
}

}  // namespace

bool matches_suffix(std::string_view name, std::string_view pattern) {
  return name.ends_with(pattern) &&
         (name.size() == pattern.size() || name[name.size() - pattern.size() - 1] == '.');
}

std::string leaf_name(const std::string& name) {
  return name.substr(name.rfind('.') + 1);
}

std::string parent_name(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

// The settings' regular expressions, which share one MatchBudget. Results are cached by name, so the export's
// repeated queries after training cost nothing and cannot exceed the budget.
class Targets::Patterns {
 public:
  struct Match {
    size_t index;
    std::string group;
  };

  struct List {
    std::vector<Pattern> patterns;
    std::map<std::string, std::optional<Match>> known;
  };

  explicit Patterns(const AdapterConfig& config) {
    using enum PatternUse;
    const auto add = [](List& list, PatternUse use, const std::string& text, const std::string& key) {
      list.patterns.push_back(peft_pattern(use, text, "adapter." + key));
    };
    if (const auto& text = config.target_modules.regex) add(targeted, whole_name, *text, "target_modules");
    if (const auto& text = config.exclude_modules.regex) add(excluded, whole_name, *text, "exclude_modules");
    for (const std::string& text : config.modules_to_save) add(excluded, saved, text, "modules_to_save");
    for (const auto& entry : config.rank_pattern) add(ranks, name_end, entry.first, "rank_pattern");
    for (const auto& entry : config.alpha_pattern) add(alphas, name_end, entry.first, "alpha_pattern");
    for (const std::string& text : config.layers_pattern) add(numbered, layers, text, "layers_pattern");
    if (config.layers_pattern.empty()) add(numbered, layers, "[^.]*", "layers_pattern");
  }

  std::optional<Match> first_match(List& list, const std::string& name) {
    const std::lock_guard lock(mutex_);
    if (const auto known = list.known.find(name); known != list.known.end()) return known->second;
    std::optional<Match> match;
    for (size_t index = 0; !match && index < list.patterns.size(); ++index) {
      if (auto group = list.patterns[index].match(name, budget_)) match = {index, std::move(*group)};
    }
    return list.known[name] = match;
  }

  std::optional<int64_t> layer_of(const std::string& module) {
    const std::optional<Match> match = first_match(numbered, module);
    return match ? std::optional<int64_t>(std::stoll(match->group)) : std::nullopt;
  }

  List targeted;
  List excluded;
  List ranks;
  List alphas;
  List numbered;

 private:
  std::mutex mutex_;
  MatchBudget budget_;
};

Targets::Targets(const AdapterConfig& config)
    : config_(config), patterns_(std::make_shared<Patterns>(config)) {}

bool Targets::adapts_module(const std::string& module, bool in_all_linear) {
  modules_.push_back(module);
  if (saves(module) || listed(module, config_.exclude_modules.names)) return false;
  if (patterns_->first_match(patterns_->excluded, module)) return false;

  const auto in_chosen_layer = [&] {
    const std::vector<int64_t>& chosen = config_.layers_to_transform;
    return chosen.empty() || std::ranges::count(chosen, patterns_->layer_of(module).value_or(-1)) > 0;
  };
  const ModuleSelector& targets = config_.target_modules;
  const bool adapted =
      (targets.all_linear && in_all_linear) || patterns_->first_match(patterns_->targeted, module) ||
      std::ranges::count(targets.names, module) > 0 || (listed(module, targets.names) && in_chosen_layer());
  if (adapted) adapted_.push_back(module);
  return adapted;
}

bool Targets::adapts_parameter(const std::string& parameter) {
  parameters_.push_back(parameter);
  return listed(parameter, config_.target_parameters) && !saves(parent_name(parameter));
}

bool Targets::saves(const std::string& module) {
  if (config_.type == AdapterType::full) return true;
  saveable_.push_back(module);
  return std::ranges::any_of(config_.modules_to_save,
                             [&](const std::string& pattern) { return within_saved(module, pattern); });
}

bool Targets::saves_loosely(const std::string& module) const {
  const auto any = [&](const std::string& start) {
    return std::ranges::any_of(config_.modules_to_save, [&](const std::string& pattern) {
      return within_saved("." + module, start + pattern);
    });
  };
  return any("") && !any(".");
}

std::set<std::string> Targets::saved_by(const std::string& pattern) const {
  std::set<std::string> modules;
  for (const std::string& module : saveable_) {
    const size_t at = (module + ".").find(pattern + ".");
    if (at != std::string::npos) modules.insert(module.substr(0, at + pattern.size()));
  }
  return modules;
}

int64_t Targets::rank(const std::string& name) const {
  const auto match = patterns_->first_match(patterns_->ranks, name);
  return match ? config_.rank_pattern[match->index].second : config_.r;
}

double Targets::alpha(const std::string& name) const {
  if (const auto match = patterns_->first_match(patterns_->alphas, name))
    return config_.alpha_pattern[match->index].second;
  return config_.type == AdapterType::lora ? config_.lora_alpha : config_.alpha;
}

std::vector<std::string> Targets::unmatched() const {
  constexpr size_t kMostMessages = 20;
  std::vector<std::string> messages;
  const auto check = [&](std::string_view key, const std::vector<std::string>& patterns,
                         const std::vector<std::string>& names,
                         const std::function<bool(const std::string&, const std::string&)>& fits) {
    for (const std::string& pattern : patterns) {
      if (messages.size() == kMostMessages) return;
      if (std::ranges::any_of(names, [&](const std::string& name) { return fits(name, pattern); })) continue;
      std::set<std::string> short_names;
      for (const std::string& name : names) {
        short_names.insert(name.ends_with(".weight") ? leaf_name(name.substr(0, name.rfind('.'))) + ".weight"
                                                     : leaf_name(name));
      }
      std::string message = fmt::format("adapter.{}: '{}' matches nothing in this model, which has {}.{}",
                                        key, pattern, fmt::join(short_names, ", "),
                                        did_you_mean(pattern, {short_names.begin(), short_names.end()}));
      if (key == "target_modules") message += hint_on_experts(parameters_);
      messages.push_back(std::move(message));
    }
  };
  check("target_modules", config_.target_modules.names, modules_, matches_suffix);
  check("target_parameters", config_.target_parameters, parameters_, matches_suffix);
  check("modules_to_save", config_.modules_to_save, saveable_, within_saved);
  if (config_.target_modules.regex) {
    check("target_modules", {*config_.target_modules.regex}, modules_,
          [&](const std::string& name, const std::string&) {
            return patterns_->first_match(patterns_->targeted, name).has_value();
          });
  }
  return messages;
}

}  // namespace upcast
