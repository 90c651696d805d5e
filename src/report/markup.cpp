#include "src/report/markup.h"

#include <fmt/format.h>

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
  --line: #1f63c6; --warning: #fff3d6; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa4b5; --rule: #333b49;
  --paper: #14181f; --line: #6ea8fe; --warning: #43350f; } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin-top: 2rem; font-size: 1.15rem; border-bottom: 1px solid var(--rule); }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); gap: .8rem 1.5rem; }
dt, th, figcaption small { color: var(--faint); font-weight: normal; }
dd { margin: 0; font-size: 1.15rem; }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); gap: 1.5rem; }
figure { margin: 0; }
figcaption small { float: right; }
svg text { fill: var(--faint); font-size: 13px; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--line); stroke-width: 1.6; stroke-linejoin: round; }
polygon { fill: var(--line); stroke: var(--line); opacity: .25; }
circle { fill: var(--line); }
table { display: block; overflow-x: auto; border-collapse: collapse; white-space: nowrap; }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid var(--rule); }
.warning { background: var(--warning); padding: .5rem .8rem; }
.sample { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(21rem, 100%), 1fr)); gap: 0 1.5rem;
  align-items: start; padding: .8rem 0; border-bottom: 1px solid var(--rule); }
.passage { margin: .4rem 0; padding-left: .6rem; border-left: 3px solid var(--line); }
.asked .passage { border-color: var(--rule); }
.passage small, .passage em, .sample summary { color: var(--faint); }
.passage p { margin: 0; white-space: pre-wrap; max-height: 16rem; overflow-y: auto; }
summary { cursor: pointer; }
pre { white-space: pre-wrap; font-size: 13px; }
)";

}  // namespace

std::string page_start(std::string_view title, std::string_view style) {
  return fmt::format("{0}{1}</style>\n<title>{2} - Upcast</title>\n<h1>{2}</h1>\n", kHead, style,
                     escaped(title));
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

}  // namespace upcast
