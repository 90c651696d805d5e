// Escapes text from users and their files, so that it cannot control a terminal or break
// the format around it.
//
// A control here is any of C0, DEL and C1, a line or paragraph separator, a mark that overrides or isolates
// the direction of writing, the byte-order mark, U+FFFE, U+FFFF, or a byte that is not UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace upcast {

// For a terminal: each control but newline and tab becomes an escape, such as \x1b. It is idempotent.
std::string printable(std::string_view text);
// The same, for newline and tab too.
std::string printable_line(std::string_view text);

// JSON on one line, with \uXXXX for each control. YAML and Python read such strings as JSON does.
std::string printable_json(std::string_view json);

// Quotes `text` as one shell word, for a command that a message suggests.
std::string shell_word(std::string_view text);

}  // namespace upcast
