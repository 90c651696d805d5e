// The schema as a JSON Schema, with which editors complete and check configs.
#pragma once

#include <string>
#include <string_view>

namespace upcast {

inline constexpr const char* kJsonSchemaFile = "upcast.schema.json";

// Draft 7, which every editor reads. Throws std::logic_error if the Field of a key states no shape.
std::string json_schema_text();

// Whether `text` starts as that of every release does.
bool is_json_schema_of_upcast(std::string_view text);

}  // namespace upcast
