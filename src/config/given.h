// Reads the YAML values of a config as booleans, numbers, texts and paths.
#pragma once

#include <charconv>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "src/config/yaml.h"
#include "src/support/files.h"

namespace upcast {

// A YAML value as the user gave it. Each accessor returns nullopt if the value is not of that type.
struct Given {
  const YamlNode& node;
  const fs::path& base;  // the folder that relative paths start from

  bool is(std::string_view word) const;
  std::optional<std::string> text() const;  // not empty
  std::optional<bool> boolean() const;
  std::optional<double> number() const;  // finite
  std::optional<int64_t> integer(int64_t minimum,
                                 int64_t maximum = std::numeric_limits<int32_t>::max()) const;
  std::optional<fs::path> path() const;
  std::vector<Given> items() const;  // of a list; any other value is a list of one
};

// YAML allows 1_000 and +1.
template <class T>
std::optional<T> parse_number(std::string text) {
  if (text.starts_with('_')) return std::nullopt;
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

bool is_whole(double value);
// A whole number is written without a fraction.
Json number_json(double value);

}  // namespace upcast
