// YAML as a bounded tree of untyped text. The schema, not the spelling, decides what type a scalar has.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/support/json.h"

namespace upcast {

struct YamlNode {
  enum class Kind { null, scalar, list, map };
  Kind kind = Kind::null;
  std::string text;  // of a scalar
  bool quoted = false;
  std::vector<YamlNode> items;  // of a list or a map
  std::string key;              // within a map
  int line = 0;                 // from 1; of the key, within a map

  std::string describe() const;  // for messages: "'abc'", "a list"
};

// Aliases and merge keys are expanded. Refuses repeated keys, a second document, and trees that are too deep
// or large. Errors start with "source:line".
YamlNode parse_yaml(std::string_view text, std::string_view source);

YamlNode yaml_from_json(const Json& value);

// `value` as one line of YAML, in a form that YAML 1.1 and 1.2 read alike.
std::string yaml_text(const Json& value);

}  // namespace upcast
