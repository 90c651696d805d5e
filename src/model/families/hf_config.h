// Typed reading of a model's config.json, with errors that name the setting.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/activation.h"
#include "src/support/json.h"

namespace upcast {

class HfConfig {
 public:
  // `decoder` is the module that holds the embedding and the layers.
  explicit HfConfig(Json values, std::string decoder = "model");

  const Json& json() const { return values_; }
  std::string module(std::string_view name) const { return decoder_ + "." + std::string(name); }
  bool has(const std::string& key) const;  // present and not null

  // `fallback` serves for a setting that is absent or null. Without one, the setting is required.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;  // positive
  int64_t integer(const std::string& key, std::optional<int64_t> fallback = {}) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  kernels::Activation activation(const std::string& key, const std::string& fallback) const;
  int64_t layer_count(const std::string& key, int64_t fallback) const;
  // A layer's entry in a list that has one for each, which must be among `known`. Null without the list.
  Json of_layer(const std::string& key, int64_t layer, const std::vector<Json>& known) const;
  // pad_token_id as a row of the embedding. Null switches it off.
  std::optional<int64_t> padding_row(std::optional<int64_t> if_absent) const;

  // For settings that null switches off, giving 0, while absence selects the family's default.
  double nullable(const std::string& key, double if_absent) const;

  [[noreturn]] void refuse(const std::string& key, std::string_view reason) const;
  void refuse_if_true(const std::string& key) const;
  // For a setting that only a model's own code reads: refuses any value but the one that transformers
  // assumes.
  void require(const std::string& key, const Json& value) const;

 private:
  template <class T>
  T read(const std::string& key, const std::optional<T>& fallback, bool (Json::*is_kind)() const noexcept,
         std::string_view kind) const;

  Json values_;
  std::string decoder_;
};

// The function that transformers knows by `name`, if it is one of ours.
std::optional<kernels::Activation> activation_named(std::string_view name);

}  // namespace upcast
