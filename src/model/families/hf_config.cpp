#include "src/model/families/hf_config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/support/error.h"

namespace upcast {

HfConfig::HfConfig(Json values, std::string decoder)
    : values_(std::move(values)), decoder_(std::move(decoder)) {}

bool HfConfig::has(const std::string& key) const {
  return values_.contains(key) && !values_[key].is_null();
}

template <class T>
T HfConfig::read(const std::string& key, const std::optional<T>& fallback,
                 bool (Json::*is_kind)() const noexcept, std::string_view kind) const {
  if (!has(key)) {
    if (!fallback) throw InputError("the model's config.json lacks `{}`", key);
    return *fallback;
  }
  if (!(values_[key].*is_kind)()) refuse(key, fmt::format("it must be {}", kind));
  return values_[key].get<T>();
}

int64_t HfConfig::integer(const std::string& key, std::optional<int64_t> fallback) const {
  return read(key, fallback, &Json::is_number_integer, "a whole number");
}

int64_t HfConfig::size(const std::string& key, std::optional<int64_t> fallback) const {
  constexpr int64_t kLargest = int64_t{1} << 30;  // so that products of two sizes cannot overflow
  const int64_t value = integer(key, fallback);
  if (value < 1 || value > kLargest) refuse(key, fmt::format("it must lie between 1 and {}", kLargest));
  return value;
}

double HfConfig::number(const std::string& key, std::optional<double> fallback) const {
  return read(key, fallback, &Json::is_number, "a number");
}

bool HfConfig::flag(const std::string& key, bool fallback) const {
  return read<bool>(key, fallback, &Json::is_boolean, "true or false");
}

std::string HfConfig::text(const std::string& key, const std::optional<std::string>& fallback) const {
  return read(key, fallback, &Json::is_string, "a string");
}

kernels::Activation HfConfig::activation(const std::string& key, const std::string& fallback) const {
  const auto function = activation_named(text(key, fallback));
  if (!function)
    refuse(key, "the supported activations are silu, gelu, gelu_new, gelu_pytorch_tanh, relu and relu2");
  return *function;
}

int64_t HfConfig::layer_count(const std::string& key, int64_t fallback) const {
  constexpr int64_t kMostLayers = 10000;
  const int64_t layers = size(key, fallback);
  if (layers > kMostLayers) refuse(key, fmt::format("the limit is {}", kMostLayers));
  return layers;
}

Json HfConfig::of_layer(const std::string& key, int64_t layer, const std::vector<Json>& known) const {
  if (!has(key)) return {};
  const Json& entries = values_[key];
  if (!entries.is_array() || std::ssize(entries) != size("num_hidden_layers"))
    refuse(key, "it must have one entry per layer");
  if (std::ranges::find(known, entries[layer]) != known.end()) return entries[layer];
  std::vector<std::string> names;
  names.reserve(known.size());
  for (const Json& entry : known)
    names.push_back(entry.is_string() ? entry.get<std::string>() : entry.dump());
  refuse(key, fmt::format("the supported types are {}", fmt::join(names, " and ")));
}

std::optional<int64_t> HfConfig::padding_row(std::optional<int64_t> if_absent) const {
  if (!values_.contains("pad_token_id")) return if_absent;
  if (!has("pad_token_id")) return std::nullopt;
  const int64_t row = integer("pad_token_id");
  return row < 0 ? row + size("vocab_size") : row;
}

double HfConfig::nullable(const std::string& key, double if_absent) const {
  return values_.contains(key) ? number(key, 0) : if_absent;
}

void HfConfig::refuse(const std::string& key, std::string_view reason) const {
  throw InputError("the model's config.json has `{}`: {}, which is not supported: {}", key,
                   brief(values_.value(key, Json())), reason);
}

void HfConfig::refuse_if_true(const std::string& key) const {
  if (flag(key, false)) refuse(key, "it changes what the model computes");
}

void HfConfig::require(const std::string& key, const Json& value) const {
  if (has(key) && values_[key] != value)
    refuse(key, fmt::format("it must be {}", value.is_string() ? value.get<std::string>() : value.dump()));
}

std::optional<kernels::Activation> activation_named(std::string_view name) {
  if (name == "silu" || name == "swish") return kernels::Activation::silu;
  if (name == "gelu") return kernels::Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return kernels::Activation::gelu_tanh;
  }
  if (name == "relu") return kernels::Activation::relu;
  if (name == "relu2") return kernels::Activation::relu_squared;
  return std::nullopt;
}

}  // namespace upcast
