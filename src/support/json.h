// JSON from files that others wrote.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace upcast {

// Objects keep their order, which is meaningful in PEFT's patterns. Finding a key is a linear search.
using Json = nlohmann::ordered_json;

// Throws InputError naming `source`, the line and the column. Accepts Python's bare Infinity, -Infinity and
// NaN and transformers' {"__float__": "Infinity"}; refuses repeated keys and nesting deeper than 64.
Json parse_json(std::string_view text, std::string_view source);

// The file must hold an object.
Json read_json(const std::filesystem::path& path, int64_t max_bytes = int64_t{16} << 20);

// In constant time, unlike operator[]. The object must not have `key` yet.
void append_member(Json& object, std::string key, Json value);

// Indented, with a final newline. Values that are not finite are written in transformers' spelling.
std::string json_text(const Json& value);

// One line, cut short if it is long: for quoting a value in a message.
std::string brief(const Json& value);

}  // namespace upcast
