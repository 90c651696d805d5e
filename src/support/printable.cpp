#include "src/support/printable.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdint>

#include "src/support/utf8.h"

namespace upcast {
namespace {

bool is_control(const Character& character) {
  if (!character.code) return true;
  const char32_t code = *character.code;
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069) || code == 0xfeff || code == 0xfffe || code == 0xffff;
}

template <class Escape>
std::string with_controls_as(std::string_view text, Escape escape) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    const Character character = take_character(text);
    if (is_control(character)) {
      shown += escape(character);
    } else {
      shown += character.bytes;
    }
  }
  return shown;
}

std::string terminal_escape(const Character& character) {
  const uint32_t code = character.code.value_or(static_cast<unsigned char>(character.bytes[0]));
  if (code == '\n') return "\\n";
  return code < 0x100 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
}

}  // namespace

std::string printable(std::string_view text) {
  return with_controls_as(text, [](const Character& character) {
    const bool lays_out = character.bytes == "\n" || character.bytes == "\t";
    return lays_out ? std::string(character.bytes) : terminal_escape(character);
  });
}

std::string printable_line(std::string_view text) {
  return with_controls_as(text, terminal_escape);
}

std::string printable_json(std::string_view json) {
  return with_controls_as(json, [](const Character& character) {
    return fmt::format("\\u{:04x}", static_cast<uint32_t>(character.code.value_or(0xfffd)));
  });
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_-+=.,:/@%").find(c) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? R"('\'')" : std::string(1, c);
  // A control cannot be shown as it is, so it gets the shell's own escapes, between two quoted parts.
  return with_controls_as(quoted + "'", [](const Character& character) {
    std::string bytes;
    for (const unsigned char byte : character.bytes) bytes += fmt::format("\\x{:02x}", byte);
    return "'$'" + bytes + "''";
  });
}

}  // namespace upcast
