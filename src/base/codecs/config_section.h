// An object within a quantization_config, which knows its own path for messages. Null counts as absent.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/support/json.h"

namespace upcast {

// Every refusal is an InputError that names the key. `json` must outlive the section.
class ConfigSection {
 public:
  ConfigSection(const Json& json, std::string path);

  const Json& get(const std::string& key) const;
  ConfigSection section(const std::string& key) const { return {get(key), path_ + "." + key}; }
  // The key's value, which must be among `readable`. `fallback` is what an absent key means.
  Json one_of(const std::string& key, const Json& fallback, const std::vector<Json>& readable) const;
  [[noreturn]] void refuse(const std::string& key, const Json& value, std::string_view readable) const;

  // Of a config of compressed-tensors: each group's `weights`. Refuses transforms and sparsity.
  std::vector<ConfigSection> compressed_weights() const;

 private:
  const Json* json_;
  std::string path_;
};

}  // namespace upcast
