// The schema as text: a resolved config, the help and the reference.
#include "src/config/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "src/config/schema.h"

namespace upcast {
namespace {

std::string section_of(const Key& key) {
  const size_t dot = key.name.find('.');
  return dot == std::string::npos ? "" : key.name.substr(0, dot);
}

std::string meaning(const Key& key) {
  return key.only_for.empty() ? key.help : fmt::format("({}) {}", key.type_names(), key.help);
}

std::string wrapped(const std::string& text, size_t indent) {
  constexpr size_t kWidth = 100;
  std::string lines;
  std::string line;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (!line.empty() && line.size() + 1 + word.size() > kWidth) lines += std::exchange(line, "") + "\n";
    line += (line.empty() ? std::string(indent, ' ') : " ") + word;
  }
  return lines + line + "\n";
}

}  // namespace

std::string config_yaml(const Config& config) {
  Config copy = config;
  std::string text;
  std::string previous;
  for (const Key& key : schema(copy)) {
    if (!key.applies_to(copy.adapter.type)) continue;
    size_t start = 0;
    std::string indent;
    for (size_t dot = key.name.find('.'); dot != std::string::npos; dot = key.name.find('.', start)) {
      if (!lies_under(previous, key.name.substr(0, dot))) {
        text += fmt::format("{}{}:\n", indent, key.name.substr(start, dot - start));
      }
      start = dot + 1;
      indent += "  ";
    }
    text += fmt::format("{}{}: {}\n", indent, key.name.substr(start), yaml_text(key.field.get()));
    previous = key.name;
  }
  return text;
}

std::string config_help() {
  Config defaults;
  std::string text;
  std::string section;
  for (const Key& key : schema(defaults)) {
    if (std::exchange(section, section_of(key)) != section_of(key)) text += "\n";
    const Json value = key.field.get();
    text += fmt::format("  {}={}  ({})\n", key.name, value.is_null() ? "" : yaml_text(value), key.field.type);
    text += wrapped(meaning(key), 6);
  }
  return text;
}

std::string config_reference() {
  constexpr const char* kRoles[] = {"free", "fixed", "contents"};
  Config defaults;
  std::string text;
  std::optional<std::string> section;
  for (const Key& key : schema(defaults)) {
    if (section != section_of(key)) {
      section = section_of(key);
      text +=
          fmt::format("\n### {}\n\n| Key | Value | Default | On resume | Meaning |\n|---|---|---|---|---|\n",
                      section->empty() ? "Top level" : *section);
    }
    const Json value = key.field.get();
    text += fmt::format("| `{}` | {} | {} | {} | {} |\n", key.name, key.field.type,
                        value.is_null() ? "" : "`" + yaml_text(value) + "`",
                        kRoles[static_cast<int>(key.role)], meaning(key));
  }
  return text;
}

}  // namespace upcast
