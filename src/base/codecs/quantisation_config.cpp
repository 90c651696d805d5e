#include "src/base/codecs/quantisation_config.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "src/base/codecs/codec.h"
#include "src/base/codecs/config_section.h"
#include "src/formats/model_folder.h"
#include "src/support/pattern.h"

namespace upcast {
namespace {

using Reader = std::pair<ConfigKind, const ScaledCodec*>;

// Keeps the readers whose `field` is the config's `key`, and refuses a value that leaves none.
void narrow(std::vector<Reader>& readers, std::string_view ConfigKind::* field, const ConfigSection& config,
            const std::string& key) {
  std::vector<Json> readable;
  for (const auto& [kind, codec] : readers) {
    const Json word = kind.*field;
    if (std::ranges::find(readable, word) == readable.end()) readable.push_back(word);
  }
  const auto value = config.one_of(key, nullptr, readable).get<std::string>();
  std::erase_if(readers, [&](const Reader& reader) { return reader.first.*field != value; });
}

}  // namespace

QuantisationConfig read_quantisation_config(const Json& model_config, std::string_view location) {
  const Json stated = setting_or_text_setting(model_config, "quantization_config");
  if (stated.is_null()) return {};
  const ConfigSection config(stated, fmt::format("{}: quantization_config", location));
  std::vector<Reader> readers;
  for (const ScaledCodec* codec : scaled_codecs()) {
    for (const ConfigKind& kind : codec->traits.configs) readers.emplace_back(kind, codec);
  }
  narrow(readers, &ConfigKind::method, config, "quant_method");
  if (!readers.front().first.format.empty()) narrow(readers, &ConfigKind::format, config, "format");
  const auto& [kind, codec] = readers.front();
  QuantisationConfig result = codec->read_config(config);
  result.method = kind.method;
  for (const std::string& key : codec->skip_keys(stated)) {
    for (const Json& module : config.get(key)) {
      if (module.is_string()) result.skipped.push_back(module);
    }
  }
  return result;
}

QuantisationConfig read_modelopt_hint(const Json& file) {
  if (!file.value("quantization", Json()).is_object()) return {};
  const ConfigSection stated(file["quantization"], "");
  const Json& algorithm = stated.get("quant_algo");
  if (algorithm != "NVFP4" && algorithm != "FP8") return {};
  const Json config = {
      {"quant_method", "modelopt"}, {"quant_algo", algorithm}, {"ignore", stated.get("exclude_modules")}};
  return read_quantisation_config({{"quantization_config", config}}, "");
}

bool skips(const QuantisationConfig& config, const std::string& module) {
  constexpr std::string_view kRegex = "re:";
  MatchBudget budget;
  return std::ranges::any_of(config.skipped, [&](const std::string& entry) {
    if (!entry.starts_with(kRegex))
      return fnmatch(("*." + entry + ".*").c_str(), ("." + module + ".").c_str(), 0) == 0;
    return Pattern(entry.substr(kRegex.size()), Pattern::Extent::start, "config.json's quantization_config")
        .match(module, budget)
        .has_value();
  });
}

at::ScalarType config_dtype(const Json& model_config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    const Json stated = setting_or_text_setting(model_config, key);
    if (!stated.is_string()) continue;
    const auto name = stated.get<std::string>();
    if (name == "float16") return at::kHalf;
    return name == "bfloat16" || name.starts_with("float8") ? at::kBFloat16 : at::kFloat;
  }
  return setting_or_text_setting(model_config, "quantization_config").is_null() ? at::kFloat : at::kBFloat16;
}

}  // namespace upcast
