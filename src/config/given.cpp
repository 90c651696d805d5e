#include "src/config/given.h"

#include <cctype>
#include <cmath>
#include <cstdlib>

#include "src/support/error.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;

std::string lower(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

}  // namespace

bool is_whole(double value) {
  return value == std::floor(value) && std::abs(value) < 9e15;
}

Json number_json(double value) {
  return is_whole(value) ? Json(static_cast<int64_t>(value)) : Json(value);
}

bool Given::is(std::string_view word) const {
  return node.kind == Kind::scalar && lower(node.text) == word;
}

std::optional<std::string> Given::text() const {
  if (node.text.empty()) return std::nullopt;
  return node.text;
}

std::optional<bool> Given::boolean() const {
  if (is("true") || is("yes") || is("on")) return true;
  if (is("false") || is("no") || is("off")) return false;
  return std::nullopt;
}

std::optional<double> Given::number() const {
  const auto value = parse_number<double>(node.text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::optional<int64_t> Given::integer(int64_t minimum, int64_t maximum) const {
  auto value = parse_number<int64_t>(node.text);
  if (const auto real = number(); !value && real && is_whole(*real)) value = static_cast<int64_t>(*real);
  if (value ? *value > maximum : number().value_or(0) >= static_cast<double>(maximum))
    throw InputError("{} is over the limit of {}", node.describe(), maximum);
  return value && *value >= minimum ? value : std::nullopt;
}

std::optional<fs::path> Given::path() const {
  if (!text()) return std::nullopt;
  const char* home = std::getenv("HOME");
  const bool in_home = home != nullptr && node.text.starts_with("~/");
  const fs::path full =
      (in_home ? fs::path(home) / node.text.substr(2) : base / node.text).lexically_normal();
  return full.has_filename() ? full : full.parent_path();
}

std::vector<Given> Given::items() const {
  if (node.kind != Kind::list) return {*this};
  std::vector<Given> all;
  all.reserve(node.items.size());
  for (const YamlNode& item : node.items) all.push_back({item, base});
  return all;
}

}  // namespace upcast
