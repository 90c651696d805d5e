// Where Python's regular expressions and PCRE2's are spelt differently.
#pragma once

#include <string>
#include <string_view>

namespace upcast {

// `pattern`, in the syntax of Python 3.11's `re`, as PCRE2 spells it. Groups keep their numbers. Throws
// InputError with the bare reason for what only PCRE2 would accept, and leaves other mistakes to PCRE2.
std::string pcre2_spelling(std::string_view pattern);

}  // namespace upcast
