#include "src/config/shapes.h"

#include <algorithm>
#include <cmath>

#include "src/config/given.h"

namespace upcast::shapes {
namespace {

bool is_numeric(const Json& shape) {
  const Json types = shape.value("type", Json());
  return shape.contains("pattern") && types.is_array() && (types[0] == "number" || types[0] == "integer");
}

}  // namespace

Json boolean() {
  return {{"type", {"boolean", "string"}},
          {"pattern", "^([Tt]rue|[Ff]alse|[Yy]es|[Nn]o|[Oo]n|[Oo]ff|YES|NO|ON|OFF)$"}};
}

Json integer(int64_t minimum, int64_t maximum) {
  return {{"type", {"integer", "string"}},
          {"minimum", minimum},
          {"maximum", maximum},
          {"pattern", std::string(minimum < 0 ? "^-?" : "^") + R"([0-9][0-9_]*((\.[0-9]*)?[eE][0-9]+)?$)"}};
}

Json number(const Json& bounds) {
  Json shape = {{"type", {"number", "string"}}};
  shape.update(bounds);
  shape["pattern"] = std::string(bounds.empty() ? "^-?" : "^") + R"(\.?[0-9][0-9_.]*([eE][+-]?[0-9]+)?$)";
  return shape;
}

Json text() {
  return {{"type", {"string", "number"}}, {"minLength", 1}};
}

Json label() {
  Json shape = text();
  shape["type"].push_back("boolean");
  return shape;
}

Json matching(const std::string& pattern) {
  return {{"type", "string"}, {"pattern", pattern}};
}

Json words(const std::vector<std::string>& words) {
  Json values = Json::array();
  for (const std::string& word : words) values.push_back(word == "true" ? Json(true) : Json(word));
  return {{"enum", values}};
}

Json list_of(const Json& item) {
  return {{"type", "array"}, {"items", item}};
}

Json one_or_list_of(const Json& item, int64_t fewest) {
  Json list = list_of(item);
  if (fewest > 0) list["minItems"] = fewest;
  return any_of({list, item});
}

Json map_of(const Json& value) {
  return {{"type", "object"}, {"additionalProperties", value}};
}

Json record(const Json& properties, const std::string& required) {
  return {{"type", "object"},
          {"properties", properties},
          {"required", Json::array({required})},
          {"additionalProperties", false}};
}

Json any_of(const std::vector<Json>& alternatives) {
  Json distinct = Json::array();
  for (const Json& shape : alternatives) {
    for (const Json& one : shape.contains("anyOf") ? shape["anyOf"] : Json::array({shape})) {
      if (std::find(distinct.begin(), distinct.end(), one) == distinct.end()) distinct.push_back(one);
    }
  }
  return distinct.size() == 1 ? distinct[0] : Json{{"anyOf", distinct}};
}

Json or_null(Json shape) {
  if (shape.contains("enum")) {
    shape["enum"].push_back(nullptr);
  } else if (shape.contains("type")) {
    if (!shape["type"].is_array()) shape["type"] = Json::array({shape["type"]});
    shape["type"].push_back("null");
  } else if (shape.contains("anyOf")) {
    shape["anyOf"].push_back({{"type", "null"}});
  }
  return shape;
}

Json bounded(Json shape, double least, double most) {
  if (!shape.is_structured()) return shape;
  if (!shape.is_object() || !is_numeric(shape)) {
    for (Json& part : shape) part = bounded(part, least, most);
    return shape;
  }
  if (most < shape.value("maximum", HUGE_VAL)) shape["maximum"] = number_json(most);
  if (least > 0 && shape.erase("exclusiveMinimum") > 0) {
    shape["minimum"] = least;
  } else if (least > 0) {
    shape["not"] = {{"type", "number"}, {"exclusiveMinimum", 0}, {"exclusiveMaximum", least}};
  }
  return shape;
}

}  // namespace upcast::shapes
