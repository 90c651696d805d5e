// Each expectation is what Python's `re` gives. tests/parity/test_patterns.py asks Python and PEFT.
#include "src/support/pattern.h"

#include "src/config/settings.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Pattern whole(std::string_view expression) {
  return {expression, Pattern::Extent::whole, "it"};
}

bool matches(std::string_view expression, std::string_view text) {
  MatchBudget budget;
  return whole(expression).match(text, budget).has_value();
}

TEST(Pattern, MeansWhatItDoesInPython) {
  const std::array<const char*, 3> cases[] = {
      // A pattern, a text that it matches, and one that it does not.
      {"a|ab", "ab", "abc"},
      {"a{,2}", "aa", "a{,2}"},
      {"a{,}b", "aaab", "a{,}b"},
      {"a{ 1}", "a{ 1}", "a"},
      {R"(a\Z\s?)", "a", "a\n"},
      {R"(\v)", "\v", "\n"},
      {"[[:alpha:]]", "a]", "a"},
      {"[]a]", "]", "b"},
      {"[.a.]", ".", "b"},
      {R"(\x41\u00e9\U0001F600\101.)", "Aé😀Aé", "Aé😀A"},
      {R"((?P<a_name_that_is_longer_than_32_characters>.)(?P=a_name_that_is_longer_than_32_characters)\1)",
       "xxx", "xyx"},
      {"(?P<n>a)?(?(n)b|c)", "ab", "ac"},
      {"(?iu)q(?-i:p)", "Qp", "QP"},
      {"(?x) a [ ] b # (", "a b", "ab"},
      {"(?a)a(?#)+(?x: b ) c", "aab c", "aabc"},
      {".*(?<!ab|cd)x", "adx", "cdx"},
      {"a*+b|(?>c*)c", "aab", "cc"},
  };
  for (const auto& [expression, match, other] : cases) {
    EXPECT_TRUE(matches(expression, match)) << expression;
    EXPECT_FALSE(matches(expression, other)) << expression;
  }
}

TEST(Pattern, WhatPythonRefusesIsRefused) {
  for (const char* expression : {"a)(b", "[a", "a\\", "a{2}{3}", "*a", "a(?i)b", "(?<n>a)", "(?R)", "(?|a)",
                                 "(*ACCEPT)", R"(\p{L})", R"(\Qa\E)", R"(a\K)", R"(\x{41})", R"(\1(a))",
                                 R"((a\1))", "(?<=a|bc)", "(?<=a+)", "(?P<a>)(?P<a>)"}) {
    EXPECT_THAT(refusal([&] { whole(expression); }), HasSubstr("is not a regular expression")) << expression;
  }
}

TEST(Pattern, NestingIsBounded) {
  const auto nested = [](size_t depth) { return std::string(depth, '(') + "a" + std::string(depth, ')'); };
  EXPECT_TRUE(matches(nested(100), "a"));
  EXPECT_THAT(refusal([&] { whole(nested(30'000)); }), HasSubstr("deeper than the limit of 100"));
}

TEST(Pattern, TheCostOfOneMatchAndOfAllIsBounded) {
  const std::string name = "model.layers.0.self_attn.q_proj.k_proj";
  EXPECT_THAT(refusal([&] { matches("(.*)*q_proj", name); }),
              AllOf(HasSubstr("too costly"), HasSubstr(name)));

  const Pattern slow = whole(".*.*.*q_proj");
  MatchBudget budget{1'000'000};
  EXPECT_FALSE(slow.match(name, budget));
  const auto match_many = [&] {
    for (int module = 0; module < 1000; ++module) slow.match(name, budget);
  };
  EXPECT_THAT(refusal(match_many), HasSubstr("over all of the model's names"));
}

TEST(Pattern, EverySettingIsCheckedAsPeftComposesIt) {
  const Json settings = {{"target_modules", "(q"},         {"exclude_modules", "[q"},
                         {"layers_pattern", "h)"},         {"modules_to_save", {"head("}},
                         {"rank_pattern", {{"(?i)q", 2}}}, {"alpha_pattern", {{"q**", 2}}}};
  for (const auto& setting : settings.items()) {
    EXPECT_THAT(refusal([&] { parse_adapter_settings({{setting.key(), setting.value()}}, "file"); }),
                AllOf(HasSubstr("file: adapter." + setting.key()), HasSubstr("is not a regular expression")));
  }
  EXPECT_EQ(parse_adapter_settings({{"target_modules", {"(q"}}, {"layers_pattern", ""}}, "file")
                .target_modules.names.size(),
            1);
}

}  // namespace
}  // namespace upcast
