// Text, numbers and figures, as the pages show them, and the style that the pages share.
#pragma once

#include <string>
#include <string_view>

#include "src/report/chart.h"

namespace upcast {

// A page up to its body. `style` is added to the style sheet.
std::string page_start(std::string_view title, std::string_view style);

// Everything that comes from a file passes through here.
std::string escaped(std::string_view text);

std::string short_number(double value);

// `remark` is markup.
std::string figure(const std::string& title, const Chart& chart, std::string remark = "");
std::string figure_grid(const std::string& figures);

// Runs or sources that are drawn over each other. More cannot be told apart, so the others are grey.
inline constexpr size_t kColouredLines = 9;
// The classes of the elements that stand for the line `index`.
std::string line_classes(size_t index);
// Colours `count` such lines, and singles out the one that is pointed at.
std::string lines_style(size_t count);

}  // namespace upcast
