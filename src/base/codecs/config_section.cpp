#include "src/base/codecs/config_section.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/support/error.h"

namespace upcast {

ConfigSection::ConfigSection(const Json& json, std::string path) : json_(&json), path_(std::move(path)) {
  if (!json.is_object()) throw InputError("{} is {}, but must be an object.", path_, brief(json));
}

const Json& ConfigSection::get(const std::string& key) const {
  static const Json absent;
  const auto found = json_->find(key);
  return found == json_->end() ? absent : *found;
}

void ConfigSection::refuse(const std::string& key, const Json& value, std::string_view readable) const {
  throw InputError(
      "{}.{} is {}, but Upcast reads only {}. Use the model's 16-bit weights, with model.storage=nf4 or "
      "fp8_e4m3 to quantise them while loading.",
      path_, key, brief(value), readable);
}

Json ConfigSection::one_of(const std::string& key, const Json& fallback,
                           const std::vector<Json>& readable) const {
  const Json& value = get(key).is_null() ? fallback : get(key);
  if (std::ranges::find(readable, value) != readable.end()) return value;
  std::vector<std::string> names;
  names.reserve(readable.size());
  for (const Json& choice : readable) names.push_back(choice.dump());
  refuse(key, value, fmt::format("{}", fmt::join(names, " or ")));
}

std::vector<ConfigSection> ConfigSection::compressed_weights() const {
  if (!get("transform_config").empty())
    refuse("transform_config", get("transform_config"), "models without it");
  if (!get("sparsity_config").empty()) section("sparsity_config").one_of("format", "dense", {"dense"});
  const ConfigSection groups = section("config_groups");
  std::vector<ConfigSection> weights;
  for (const auto& group : groups.json_->items())
    weights.push_back(groups.section(group.key()).section("weights"));
  return weights;
}

}  // namespace upcast
