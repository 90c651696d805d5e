// A comparison for a terminal.
#include <fmt/format.h>

#include <algorithm>

#include "src/report/comparison.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

// In a terminal's columns. fmt knows which characters take two, and shows it in how much it pads.
size_t width_of(const std::string& text) {
  const size_t field = 2 * text.size();
  return field - (fmt::formatted_size("{:<{}}", text, field) - text.size());
}

std::vector<std::string> line_of(const std::string& label, const std::vector<std::string>& cells) {
  std::vector<std::string> line = {printable_line(label)};
  for (const std::string& cell : cells) line.push_back(cell.empty() ? "-" : printable_line(cell));
  return line;
}

}  // namespace

std::string comparison_text(const Comparison& comparison) {
  std::vector<std::vector<std::string>> lines = {line_of("  run", comparison.columns)};
  for (const Comparison::Row& row : comparison.rows)
    lines.push_back(line_of((row.is_best ? "* " : "  ") + row.label, row.cells));
  std::vector<size_t> widths(lines.front().size());
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], width_of(line[i]));
  }

  std::string text;
  for (const auto& line : lines) {
    for (size_t i = 0; i + 1 < line.size(); ++i) text += fmt::format("{:<{}}  ", line[i], widths[i]);
    text += line.back() + "\n";
  }
  text += "\n";
  for (const std::string& note : comparison.notes) text += printable_line(note) + "\n";
  for (const std::string& verdict : comparison.verdicts) text += printable_line(verdict) + "\n";
  return text;
}

}  // namespace upcast
