#include "src/support/utf8.h"

#include <bit>

namespace upcast {
namespace {

std::optional<char32_t> decoded(std::string_view bytes) {
  constexpr char32_t kLeast[] = {0x80, 0x800, 0x10000};  // of two, three and four bytes
  char32_t code = bytes[0] & (0x7f >> bytes.size());
  for (const char byte : bytes.substr(1)) {
    if ((byte & 0xc0) != 0x80) return std::nullopt;
    code = code << 6 | (byte & 0x3f);
  }
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  if (code < kLeast[bytes.size() - 2] || code > 0x10ffff || is_surrogate) return std::nullopt;
  return code;
}

}  // namespace

Character take_character(std::string_view& text) {
  const auto first = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(first));
  Character character{text.substr(0, 1), std::nullopt};
  if (length == 0) {
    character.code = first;
  } else if (length >= 2 && length <= 4 && length <= text.size()) {
    character.code = decoded(text.substr(0, length));
    if (character.code) character.bytes = text.substr(0, length);
  }
  text.remove_prefix(character.bytes.size());
  return character;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (!take_character(text).code) return false;
  }
  return true;
}

}  // namespace upcast
