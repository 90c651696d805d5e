// Text and numbers, as the pages show them, and the style that the pages share.
#pragma once

#include <string>
#include <string_view>

namespace upcast {

// A page up to its heading. `style` is added to the style sheet.
std::string page_start(std::string_view title, std::string_view style = "");

// Everything that comes from a file passes through here.
std::string escaped(std::string_view text);

std::string short_number(double value);

}  // namespace upcast
