// Reading UTF-8 that may be broken.
#pragma once

#include <optional>
#include <string_view>

namespace upcast {

struct Character {
  std::string_view bytes;
  std::optional<char32_t> code;  // unset for a byte that starts no valid character
};

// Removes the first character from `text`, which must not be empty.
Character take_character(std::string_view& text);

bool is_utf8(std::string_view text);

}  // namespace upcast
