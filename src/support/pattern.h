// A regular expression in Python's dialect, matched by PCRE2 at a bounded cost.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace upcast {

// A limit on the total work of many matches. It counts PCRE2's steps, not time, so all ranks reach it alike.
struct MatchBudget {
  static constexpr int64_t kSteps = 500'000'000;
  int64_t left = kSteps;
};

class Pattern {
 public:
  enum class Extent { start, whole };  // re.match and re.fullmatch

  // Throws InputError, as do the matches when they pass a limit. Those messages start with `label`.
  Pattern(std::string_view expression, Extent extent, std::string label);

  // The text of the last group that took part, or else of the match. Nothing if `text` does not match.
  std::optional<std::string> match(std::string_view text, MatchBudget& budget) const;

 private:
  struct Compiled;
  std::string label_;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace upcast
