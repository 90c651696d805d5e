#include "src/train/rate_factors.h"

#include <algorithm>

#include "src/config/peft_patterns.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr const char* kKey = "optimizer.rate_multipliers";

// A table that is tied to another answers to the names of both.
std::vector<std::string> names_of(const Parameter& parameter, const Parameters& parameters) {
  std::vector names = {parameter.name};
  for (const ParameterAlias& alias : parameters.aliases()) {
    if (alias.of == &parameter && !alias.transposed) names.push_back(alias.name);
  }
  return names;
}

}  // namespace

std::vector<double> rate_factors(const OptimizerConfig& config, const Parameters& parameters) {
  const std::deque<Parameter>& all = parameters.all();
  std::vector<double> factors(all.size(), 1);
  std::vector<bool> is_decided(all.size());
  MatchBudget budget;
  for (const auto& [text, factor] : config.rate_multipliers) {
    const Pattern pattern = peft_pattern(PatternUse::anywhere, text, kKey);
    const auto fits = [&](const std::string& name) { return pattern.match(name, budget).has_value(); };
    bool matches = false;
    bool decides = false;
    for (size_t i = 0; i < all.size(); ++i) {
      if (std::ranges::none_of(names_of(all[i], parameters), fits)) continue;
      matches = true;
      if (is_decided[i]) continue;
      is_decided[i] = decides = true;
      factors[i] = factor;
    }
    if (!matches) {
      throw InputError(
          "{}: '{}' matches no parameter that trains. Their names run from {} to {}. Correct the pattern, or "
          "remove it",
          kKey, text, all.front().name, all.back().name);
    }
    if (!decides) {
      throw InputError(
          "{}: '{}' has no effect, because earlier patterns match all that it does, and the first match "
          "wins. Move it up",
          kKey, text);
    }
  }
  return factors;
}

}  // namespace upcast
