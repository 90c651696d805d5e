// Spelling suggestions for error messages.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace upcast {

// The candidate that `word` is most likely a misspelling of, if any is near.
std::optional<std::string> closest(std::string_view word, const std::vector<std::string>& candidates);

// " Did you mean 'x'?", to end a message with, or nothing.
std::string did_you_mean(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace upcast
