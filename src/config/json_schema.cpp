#include "src/config/json_schema.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <regex>
#include <stdexcept>

#include "src/config/shapes.h"
#include "src/config/sweep.h"

namespace upcast {
namespace {

constexpr const char* kNotice = "`upcast config --schema` prints this file, and `upcast init` replaces it.";
constexpr const char* kSweep = "sweep";

// A key or a section, by its dotted name.
struct Node {
  std::string name;
  Json shape;  // a key's own, or null for a section
  Json entry;  // of a key that is a map: the shape of one entry
};

std::string literally(const std::string& name) {
  static const std::regex dot(R"(\.)");
  return std::regex_replace(name, dot, R"(\.)");
}

Json reference_to(const std::string& name) {
  static const std::regex dot(R"(\.)");
  return {{"$ref", "#/properties/" + std::regex_replace(name, dot, "/properties/")}};
}

Json entry_of(const Json& shape) {
  for (const Json& alternative : shape.value("anyOf", Json::array({shape}))) {
    if (alternative.contains("additionalProperties")) return alternative["additionalProperties"];
  }
  return {};
}

// Under any type of adapter, since a key's choices may depend on that.
Json shape_of(const Key& key) {
  if (key.field.shape.is_null()) {
    throw std::logic_error(fmt::format(
        "the Field of {} states no shape for the JSON Schema. Make it with fields::shaped(), with one of "
        "src/config/shapes.h",
        key.name));
  }
  std::vector<Json> alternatives = {key.field.shape};
  for (const AdapterType type : key.only_for) {
    Config config{.adapter = {.type = type}};
    alternatives.push_back(find_key(schema(config), key.name)->field.shape);
  }
  return shapes::any_of(alternatives);
}

Json described(const Key& key, const Json& shape) {
  Json property = {{"description", fmt::format("{}\n\nValue: {}.", key.meaning(), key.field.type)}};
  if (const Json value = key.field.get(); !value.is_null()) property["default"] = value;
  property.update(shapes::or_null(shape));
  return property;
}

class Builder {
 public:
  Builder();
  Json section(const std::string& name) const;

 private:
  Json swept(const Node& node) const;
  Json swept_section(const std::string& name) const;
  Json rules_of_types(const std::string& section) const;
  // Those below `section`, at any depth, each with its name within that.
  std::vector<std::pair<std::string, const Node*>> below(const std::string& section) const;

  Config defaults_;
  std::vector<Key> keys_ = schema(defaults_);
  std::vector<Node> nodes_;
};

Builder::Builder() {
  for (const Key& key : keys_) {
    for (size_t dot = key.name.find('.'); dot != std::string::npos; dot = key.name.find('.', dot + 1)) {
      const std::string name = key.name.substr(0, dot);
      if (std::ranges::count(nodes_, name, &Node::name) == 0) nodes_.push_back({name});
    }
    const Json shape = shape_of(key);
    nodes_.push_back({key.name, described(key, shape), key.field.is_map ? entry_of(shape) : Json()});
  }
}

std::vector<std::pair<std::string, const Node*>> Builder::below(const std::string& section) const {
  const std::string prefix = section.empty() ? "" : section + ".";
  std::vector<std::pair<std::string, const Node*>> found;
  for (const Node& node : nodes_) {
    if (node.name.starts_with(prefix)) found.emplace_back(node.name.substr(prefix.size()), &node);
  }
  return found;
}

// A key is spelled out where it is nested, and its dotted spellings refer to that.
Json Builder::section(const std::string& name) const {
  Json properties = Json::object();
  Json patterns = Json::object();
  for (const auto& [within, node] : below(name)) {
    Json& property = properties[within];
    if (within.find('.') != std::string::npos) {
      property = reference_to(node->name);
    } else {
      property = node->shape.is_null() ? section(node->name) : node->shape;
    }
    if (!node->entry.is_null()) patterns["^" + literally(within + ".")] = shapes::or_null(node->entry);
    if (node->name != kSweep) continue;
    property.update(swept_section(""));
    for (const auto& item : property["properties"].items()) {
      patterns["^" + literally(within + "." + item.key()) + "$"] = {
          {"$ref", "#/properties/sweep/properties/" + item.key()}};
    }
    for (const auto& item : property["patternProperties"].items())
      patterns["^" + literally(within + ".") + item.key().substr(1)] = item.value();
  }
  Json shape = {{"type", {"object", "null"}}, {"additionalProperties", false}, {"properties", properties}};
  if (!patterns.empty()) shape["patternProperties"] = patterns;
  if (const Json rules = rules_of_types(name); !rules.empty()) shape["allOf"] = rules;
  return shape;
}

// A list of its values or, for a section or a map, the lists of what it holds.
Json Builder::swept(const Node& node) const {
  Json shape = {{"type", {"array", "null"}}, {"minItems", 1}, {"items", reference_to(node.name)}};
  if (node.shape.is_null()) {
    shape.update(swept_section(node.name));
  } else {
    shape["description"] = node.shape.at("description");
    if (!node.entry.is_null()) shape["additionalProperties"] = shapes::list_of(shapes::or_null(node.entry));
  }
  if (shape.contains("additionalProperties")) shape["type"] = {"array", "object", "null"};
  return shape;
}

Json Builder::swept_section(const std::string& name) const {
  Json properties = Json::object();
  Json patterns = Json::object();
  for (const auto& [within, node] : below(name)) {
    if (node->name == kSweep || why_not_swept(node->name)) continue;
    properties[within] =
        name.empty() ? swept(*node) : Json{{"$ref", "#/properties/sweep/properties/" + node->name}};
    if (!node->entry.is_null())
      patterns["^" + literally(within + ".")] = shapes::list_of(shapes::or_null(node->entry));
  }
  Json shape = {{"additionalProperties", false}, {"properties", properties}};
  if (!patterns.empty()) shape["patternProperties"] = patterns;
  return shape;
}

// Where a section states its type, the keys of other types are refused. An objective's may hold its default.
Json Builder::rules_of_types(const std::string& section) const {
  Json rules = Json::array();
  const Key* type_key = find_key(keys_, section + ".type");
  if (type_key == nullptr) return rules;
  for (const std::string& type : type_key->field.words) {
    Config config;
    find_key(schema(config), type_key->name)->field.set({yaml_from_json(type), ""});
    Json refused = Json::object();
    for (const Key& key : keys_) {
      if (!lies_under(key.name, section) || key.applies_to(config)) continue;
      refused[key.name.substr(section.size() + 1)]["enum"] =
          key.objectives.empty() ? Json::array({nullptr}) : Json::array({nullptr, key.field.get()});
    }
    const Json is_stated = {{"required", Json::array({"type"})},
                            {"properties", {{"type", {{"const", type}}}}}};
    rules.push_back({{"if", is_stated}, {"then", {{"properties", refused}}}});
  }
  return rules;
}

// One line for each key, so that a change shows as one.
std::string laid_out(const Json& value, const std::string& indent) {
  constexpr size_t kLongestLine = 1500;
  std::string line = value.dump();
  if (line.size() <= kLongestLine || !value.is_structured()) return line;
  std::vector<std::string> lines;
  for (const auto& item : value.items()) {
    lines.push_back(fmt::format("{}  {}{}", indent, value.is_object() ? Json(item.key()).dump() + ": " : "",
                                laid_out(item.value(), indent + "  ")));
  }
  return fmt::format("{}\n{}\n{}{}", line.front(), fmt::join(lines, ",\n"), indent, line.back());
}

}  // namespace

std::string json_schema_text() {
  Json root = {{"$comment", kNotice},
               {"$schema", "http://json-schema.org/draft-07/schema#"},
               {"title", "Upcast config"}};
  root.update(Builder().section(""));
  return laid_out(root, "") + "\n";
}

bool is_json_schema_of_upcast(std::string_view text) {
  return text.starts_with(fmt::format("{{\n  \"$comment\": \"{}\"", kNotice));
}

}  // namespace upcast
