#include "src/config/limits.h"

#include <fmt/format.h>

#include <cmath>

#include "src/config/shapes.h"

namespace upcast::fields {
namespace {

Field bounded(Field field, double least, double most, const std::string& bounds) {
  field.type += " (" + bounds + ")";
  field.shape = shapes::bounded(field.shape, least, most);
  field.set = [least, most, get = field.get, set = field.set](const Given& given) {
    if (!set(given)) return false;
    for (const Json& value : get()) {
      const double number = value.is_number() ? value.get<double>() : 0;
      if (number > most || (number > 0 && number < least)) return false;
    }
    return true;
  };
  return field;
}

}  // namespace

Field between(Field field, double least, double most) {
  return bounded(std::move(field), least, most, fmt::format("limits: {:g} to {:g}", least, most));
}

Field at_least(Field field, double least) {
  return bounded(std::move(field), least, INFINITY, fmt::format("lower limit: {:g}", least));
}

Field at_most(Field field, double most) {
  return bounded(std::move(field), 0, most, fmt::format("limit: {:.0f}", most));
}

}  // namespace upcast::fields
