#include "src/report/markup.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "src/support/printable.h"

namespace upcast {
namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6778; --rule: #dde1e8; --paper: #fff;
  --line: #1f63c6; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa4b5; --rule: #333b49;
  --paper: #14181f; --line: #6ea8fe; } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 60rem;
  margin: 1.5rem auto 3rem; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: clamp(1.3rem, 5vw, 1.8rem); line-height: 1.2; margin: .2rem 0 .4rem; }
h2 { margin: 2.2rem 0 .6rem; font-size: 1.15rem; border-bottom: 1px solid var(--rule); }
a { color: inherit; }
.note, dt, th, figcaption small { color: var(--faint); font-weight: normal; }
.note { margin: .3rem 0; }
table { display: block; overflow-x: auto; border-collapse: collapse; white-space: nowrap;
  font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid var(--rule); }
.curves { display: grid; gap: 1.2rem 1.5rem; margin-top: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--chart-width, 24rem), 100%), 1fr)); }
figure { margin: 0; display: flow-root; }
figcaption small { float: right; }
.chart { position: relative; height: var(--chart-height, 11rem); margin: .8rem .9rem 2.5rem 3.1rem; }
.chart svg { position: absolute; width: 100%; height: 100%; overflow: visible; }
.chart .lines { clip-path: inset(-5px); pointer-events: none; }
.lines * { vector-effect: non-scaling-stroke; pointer-events: visiblePainted; }
svg text { fill: var(--faint); font-size: 12px; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--line); stroke-width: 1.6; stroke-linejoin: round; }
polygon { fill: var(--line); stroke: var(--line); opacity: .2; }
.dot { stroke: var(--line); stroke-width: 5; stroke-linecap: round; }
.legend { display: flex; flex-wrap: wrap; gap: .1rem 1.2rem; margin: .5rem 0; }
.key { display: inline-block; width: 1.2rem; margin-right: .4rem; vertical-align: middle;
  border-top: 2px solid var(--line); }
.run { --line: #8b94a3; }
g.other { opacity: .35; }
body:has(.run:hover) g.run { opacity: var(--chosen, .12); }
)";

// On light paper and on dark.
constexpr std::array<const char*, kColouredLines> kColours = {
    "#2f7de1", "#e8801a", "#2ca05a", "#d9434e", "#9966d6", "#17a9b8", "#d96bb4", "#a5743f", "#a3a821"};

}  // namespace

std::string page_start(std::string_view title, std::string_view style) {
  return fmt::format("{}{}</style>\n<title>{} - Upcast</title>\n", kHead, style, escaped(title));
}

std::string escaped(std::string_view text) {
  std::string html;
  for (const char character : printable(text)) {
    const bool markup = std::string_view("&<>\"'").find(character) != std::string_view::npos;
    html += markup ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
  }
  return html;
}

std::string short_number(double value) {
  return std::abs(value) >= 1e3 && std::abs(value) < 1e9 ? fmt::format("{:.0f}", value)
                                                         : fmt::format("{:.4g}", value);
}

std::string figure(const std::string& title, const Chart& chart, std::string remark) {
  const auto [html, cut_off] = draw(chart, title);
  if (cut_off > 0) remark += fmt::format("{}{} off the scale", remark.empty() ? "" : ", ", cut_off);
  return fmt::format("<figure><figcaption>{}{}</figcaption>{}</figure>\n", escaped(title),
                     remark.empty() ? "" : " <small>" + remark + "</small>", html);
}

std::string figure_grid(const std::string& figures) {
  return "<div class=\"curves\">\n" + figures + "</div>\n";
}

std::string line_classes(size_t index) {
  return fmt::format("run r{}{}", index, index < kColouredLines ? "" : " other");
}

std::string lines_style(size_t count) {
  std::string style;
  for (size_t index = 0; index < count; ++index) {
    if (index < kColouredLines) style += fmt::format(".r{} {{ --line: {}; }}\n", index, kColours.at(index));
    style += fmt::format("body:has(.r{0}:hover) .r{0} {{ --chosen: 1; }}\n", index);
  }
  return style;
}

}  // namespace upcast
