#include "src/support/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "src/support/error.h"
#include "src/support/python_syntax.h"

namespace upcast {
namespace {

constexpr uint32_t kMaxNesting = 100;
constexpr uint32_t kUsualSteps = 128;
constexpr uint32_t kMaxSteps = 2'000'000;
constexpr uint32_t kMaxDepth = 10'000;
constexpr uint32_t kMaxHeapKiB = 16 << 10;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

template <class T>
Owned<T> own(T* object, void (*release)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

PCRE2_SPTR units(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

std::string reason(int error) {
  if (error == PCRE2_ERROR_PARENTHESES_NEST_TOO_DEEP)
    return fmt::format("its brackets nest deeper than the limit of {}", kMaxNesting);
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

Owned<pcre2_code> compile(std::string_view expression, Pattern::Extent extent) {
  const std::string spelt =
      fmt::format("(?:{}){}", pcre2_spelling(expression), extent == Pattern::Extent::whole ? "\\z" : "");
  const auto context = own(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_parens_nest_limit(context.get(), kMaxNesting + 1);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
#if PCRE2_MINOR >= 43
  pcre2_set_max_varlookbehind(context.get(), 0);  // Python's look-behind has one length
#endif
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(units(spelt), spelt.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error,
                                   &offset, context.get());
  if (code == nullptr) throw InputError("{}", reason(error));
  return own(code, pcre2_code_free);
}

}  // namespace

struct Pattern::Compiled {
  Owned<pcre2_code> code;
};

Pattern::Pattern(std::string_view expression, Extent extent, std::string label) : label_(std::move(label)) {
  try {
    compiled_ = std::make_shared<const Compiled>(Compiled{compile(expression, extent)});
  } catch (const InputError& error) {
    throw InputError("{} is not a regular expression in Python's syntax: {}", label_, error.what());
  }
}

std::optional<std::string> Pattern::match(std::string_view text, MatchBudget& budget) const {
  const auto context = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  const auto groups =
      own(pcre2_match_data_create_from_pattern(compiled_->code.get(), nullptr), pcre2_match_data_free);
  pcre2_set_depth_limit(context.get(), kMaxDepth);
  pcre2_set_heap_limit(context.get(), kMaxHeapKiB);

  // PCRE2 does not tell how many steps a match took. So each attempt is charged its limit, which starts low.
  int result = PCRE2_ERROR_MATCHLIMIT;
  for (uint32_t steps = 0; result == PCRE2_ERROR_MATCHLIMIT && steps < kMaxSteps;) {
    steps = std::clamp(4 * steps, kUsualSteps, kMaxSteps);
    budget.left -= steps;
    if (budget.left < 0) {
      throw InputError(
          "{} is too costly: over all of the model's names, matching passes the limit of {} steps. "
          "Use fewer or simpler patterns",
          label_, MatchBudget::kSteps);
    }
    pcre2_set_match_limit(context.get(), steps);
    result = pcre2_match(compiled_->code.get(), units(text), text.size(), 0, 0, groups.get(), context.get());
  }
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    throw InputError(
        "{} is too costly to match against {}: {}. A match may take {} steps, {} levels and {} MiB. Simplify "
        "it: a repeat within a repeat, as in (.*)*, is the usual cause",
        label_, text, reason(result), kMaxSteps, kMaxDepth, kMaxHeapKiB >> 10);
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(groups.get()) + 2 * static_cast<size_t>(result - 1);
  return std::string(text.substr(bounds[0], bounds[1] - bounds[0]));
}

}  // namespace upcast
