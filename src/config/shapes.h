// The JSON Schemas of values, for Field::shape. A scalar of a config has no type until its key gives it one,
// and YAML readers disagree on 2e-4, 1_000 and yes. So numbers and truths may also be such strings.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "src/support/json.h"

namespace upcast::shapes {

Json boolean();
Json integer(int64_t minimum, int64_t maximum = std::numeric_limits<int32_t>::max());
// `bounds` holds JSON Schema's keywords, such as {"minimum": 0}.
Json number(const Json& bounds = Json::object());
Json text();
Json label();  // a text that may also be spelled as a truth
Json matching(const std::string& pattern);
Json words(const std::vector<std::string>& words);

Json list_of(const Json& item);
Json one_or_list_of(const Json& item, int64_t fewest = 0);
Json map_of(const Json& value);
// A map with no other keys than those of `properties`.
Json record(const Json& properties, const std::string& required);

Json any_of(const std::vector<Json>& alternatives);
Json or_null(Json shape);

// Bounds every number in `shape`, but for 0, as limits.h does. A shape that is not stated stays so.
Json bounded(Json shape, double least, double most);

}  // namespace upcast::shapes
