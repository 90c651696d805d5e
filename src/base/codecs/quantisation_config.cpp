#include "src/base/codecs/quantisation_config.h"

#include <fmt/format.h>

#include <algorithm>

#include "src/base/codecs/codec.h"
#include "src/base/codecs/config_section.h"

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
  const auto found = model_config.find("quantization_config");
  if (found == model_config.end() || found->is_null()) return {};
  const ConfigSection config(*found, fmt::format("{}: quantization_config", location));
  std::vector<Reader> readers;
  for (const ScaledCodec* codec : scaled_codecs()) {
    for (const ConfigKind& kind : codec->traits.configs) readers.emplace_back(kind, codec);
  }
  narrow(readers, &ConfigKind::method, config, "quant_method");
  if (!readers.front().first.format.empty()) narrow(readers, &ConfigKind::format, config, "format");
  const auto& [kind, codec] = readers.front();
  QuantisationConfig result = codec->read_config(config);
  result.method = kind.method;
  return result;
}

at::ScalarType config_dtype(const Json& model_config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    const auto found = model_config.find(key);
    if (found == model_config.end() || !found->is_string()) continue;
    const auto name = found->get<std::string>();
    if (name == "float16") return at::kHalf;
    return name == "bfloat16" || name.starts_with("float8") ? at::kBFloat16 : at::kFloat;
  }
  return model_config.value("quantization_config", Json()).is_null() ? at::kFloat : at::kBFloat16;
}

}  // namespace upcast
