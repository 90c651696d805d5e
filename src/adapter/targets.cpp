#include "src/adapter/targets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <set>

#include "src/support/error.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

std::regex compile(const std::string& pattern, std::string_view key) {
  try {
    return std::regex(pattern);
  } catch (const std::regex_error& error) {
    throw InputError("adapter.{}: '{}' is not a regular expression: {}", key, pattern, error.what());
  }
}

template <class Value>
std::vector<std::pair<std::regex, Value>> compile_patterns(
    const std::vector<std::pair<std::string, Value>>& patterns, std::string_view key) {
  std::vector<std::pair<std::regex, Value>> compiled;
  compiled.reserve(patterns.size());
  for (const auto& [pattern, value] : patterns) {
    compiled.emplace_back(compile(R"((.*\.)?()" + pattern + ")", key), value);
  }
  return compiled;
}

template <class Value>
Value first_match(const std::vector<std::pair<std::regex, Value>>& patterns, const std::string& name,
                  Value fallback) {
  for (const auto& [pattern, value] : patterns) {
    if (std::regex_match(name, pattern)) return value;
  }
  return fallback;
}

bool listed(const std::string& name, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return matches_suffix(name, pattern); });
}

// Unlike the other lists, modules_to_save needs no dot before a suffix: "norm" fits "input_layernorm".
bool within_saved(const std::string& module, const std::string& pattern) {
  return (module + ".").find(pattern + ".") != std::string::npos;
}

}  // namespace

bool matches_suffix(std::string_view name, std::string_view pattern) {
  return name.ends_with(pattern) &&
         (name.size() == pattern.size() || name[name.size() - pattern.size() - 1] == '.');
}

std::string leaf_name(const std::string& name) {
  return name.substr(name.rfind('.') + 1);
}

Targets::Targets(const AdapterConfig& config)
    : config_(config),
      ranks_(compile_patterns(config.rank_pattern, "rank_pattern")),
      alphas_(compile_patterns(config.alpha_pattern, "alpha_pattern")) {
  if (config.target_modules.regex) target_regex_ = compile(*config.target_modules.regex, "target_modules");
  if (config.exclude_modules.regex)
    exclude_regex_ = compile(*config.exclude_modules.regex, "exclude_modules");
  for (const std::string& layers :
       config.layers_pattern.empty() ? std::vector<std::string>{"[^.]*"} : config.layers_pattern) {
    layer_regexes_.push_back(compile(R"(\.(?:)" + layers + R"()\.(\d+)\.)", "layers_pattern"));
  }
}

bool Targets::in_chosen_layer(const std::string& module) const {
  if (config_.layers_to_transform.empty()) return true;
  for (const std::regex& layers : layer_regexes_) {
    std::smatch found;
    if (std::regex_search(module, found, layers)) {
      return std::ranges::count(config_.layers_to_transform, std::stoll(found[found.size() - 1])) > 0;
    }
  }
  return false;
}

bool Targets::adapts_module(const std::string& module, bool in_all_linear) {
  modules_.push_back(module);
  if (saves(module) || listed(module, config_.exclude_modules.names)) return false;
  if (exclude_regex_ && std::regex_match(module, *exclude_regex_)) return false;

  const ModuleSelector& targets = config_.target_modules;
  const bool adapted = (targets.all_linear && in_all_linear) ||
                       (target_regex_ && std::regex_match(module, *target_regex_)) ||
                       std::ranges::count(targets.names, module) > 0 ||
                       (listed(module, targets.names) && in_chosen_layer(module));
  if (adapted) adapted_.push_back(module);
  return adapted;
}

bool Targets::adapts_parameter(const std::string& parameter) {
  parameters_.push_back(parameter);
  return listed(parameter, config_.target_parameters) && !saves(parameter.substr(0, parameter.rfind('.')));
}

bool Targets::saves(const std::string& module) {
  saveable_.push_back(module);
  return std::ranges::any_of(config_.modules_to_save,
                             [&](const std::string& pattern) { return within_saved(module, pattern); });
}

int64_t Targets::rank(const std::string& name) const {
  return first_match(ranks_, name, config_.r);
}

double Targets::alpha(const std::string& name) const {
  return first_match(alphas_, name, config_.type == AdapterType::lora ? config_.lora_alpha : config_.alpha);
}

std::vector<std::string> Targets::unmatched() const {
  std::vector<std::string> messages;
  const auto check = [&](std::string_view key, const std::vector<std::string>& patterns,
                         const std::vector<std::string>& names,
                         const std::function<bool(const std::string&, const std::string&)>& fits) {
    for (const std::string& pattern : patterns) {
      if (std::ranges::any_of(names, [&](const std::string& name) { return fits(name, pattern); })) continue;
      std::set<std::string> short_names;
      for (const std::string& name : names) {
        short_names.insert(name.ends_with(".weight") ? leaf_name(name.substr(0, name.rfind('.'))) + ".weight"
                                                     : leaf_name(name));
      }
      std::string message = fmt::format("adapter.{}: '{}' matches nothing in this model, which has {}.{}",
                                        key, pattern, fmt::join(short_names, ", "),
                                        did_you_mean(pattern, {short_names.begin(), short_names.end()}));
      if (key == "target_modules" && std::ranges::any_of(parameters_, [](const std::string& name) {
            return name.ends_with(".gate_up_proj");
          })) {
        message +=
            " Experts and routers are adapted through adapter.target_parameters: [mlp.experts.gate_up_proj, "
            "mlp.experts.down_proj, mlp.gate.weight].";
      }
      messages.push_back(std::move(message));
    }
  };
  check("target_modules", config_.target_modules.names, modules_, matches_suffix);
  check("target_parameters", config_.target_parameters, parameters_, matches_suffix);
  check("modules_to_save", config_.modules_to_save, saveable_, within_saved);
  if (target_regex_) {
    check(
        "target_modules", {*config_.target_modules.regex}, modules_,
        [&](const std::string& name, const std::string&) { return std::regex_match(name, *target_regex_); });
  }
  return messages;
}

}  // namespace upcast
