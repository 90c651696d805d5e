// Formats a command-line override for a message to suggest.
#pragma once

#include <string>
#include <string_view>

namespace upcast {

// key=text, quoted so that both the shell and YAML hand `text` on as it is.
std::string override_word(std::string_view key, const std::string& text);

}  // namespace upcast
