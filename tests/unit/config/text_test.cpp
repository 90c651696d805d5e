// Values keep their meaning through YAML, the terminal and the shell, and numbers have limits.
#include "src/config/override_word.h"
#include "src/config/settings.h"
#include "src/config/yaml.h"
#include "src/support/log.h"
#include "src/support/printable.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Config reloaded(const Config& config) {
  const ScratchFolder folder;
  return load_config(folder.write("a.yaml", config_yaml(config)), {});
}

TEST(Printable, ControlsBecomeEscapesAndTextStays) {
  EXPECT_EQ(printable("é 日本 😀\\x\n\t"), "é 日本 😀\\x\n\t");
  EXPECT_EQ(printable("\x1b[2J\r\x7f\xc2\x9b"), R"(\x1b[2J\x0d\x7f\x9b)");
  EXPECT_EQ(printable("\u202ea\u202c\u2066b\u2069"), R"(\u202ea\u202c\u2066b\u2069)");
  EXPECT_EQ(printable("\x9b \xc0\x9b \xed\xa0\x80 \xe2\x80"), R"(\x9b \xc0\x9b \xed\xa0\x80 \xe2\x80)");
  EXPECT_EQ(printable_line("a\n\tb"), R"(a\n\x09b)");
}

TEST(Printable, MessagesPassThroughIt) {
  testing::internal::CaptureStderr();
  warn("{}", "a\x1b[2J\nb");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "warning: a\\x1b[2J\nb\n");
}

TEST(Printable, SuggestedWordsAreQuoted) {
  EXPECT_EQ(shell_word("runs/a-1.yaml"), "runs/a-1.yaml");
  EXPECT_EQ(shell_word("it's $x\n"), R"('it'\''s $x'$'\x0a''')");
  EXPECT_EQ(override_word("output", "/runs/a"), "output=/runs/a");
  EXPECT_EQ(override_word("output", "/a #1: b"), R"('output="/a #1: b"')");
}

TEST(Yaml, PyYamlsEscapesAreRead) {
  EXPECT_EQ(parse_yaml(R"("é\_\N\L\P\xE9\e\U0001F600")", "a").text, "é\u00a0\xc2\x85\u2028\u2029é\x1b😀");
  EXPECT_THAT(refusal([] { parse_yaml("\"a\xa0\"", "a"); }), HasSubstr("not UTF-8"));
}

TEST(Yaml, EmptyLinesThatEndAQuotationAreNewlines) {
  const YamlNode list =
      parse_yaml("\xef\xbb\xbf- é\n- '\n\n  '\n- 'it''s\r\n\r\n\r\n  '\n- ''\n- 'a\n  '", "a");
  std::vector<std::string> texts(list.items.size());
  std::ranges::transform(list.items, texts.begin(), &YamlNode::text);
  EXPECT_THAT(texts, testing::ElementsAre("é", "\n", "it's\n\n", "", "a "));
}

TEST(Yaml, TemplateVariablesKeepTheirTypes) {
  const Config config = load_config(
      "", {"data.template_kwargs={a: no, b: 'no', c: [On, 'oFF', y], d: 1.0}", "data.template_kwargs.e=yes"});
  const std::string expected = R"({"a":false,"b":"no","c":[true,"oFF","y"],"d":1.0,"e":true})";
  EXPECT_EQ(config.data.template_kwargs, expected);
  EXPECT_EQ(reloaded(config).data.template_kwargs, expected);
  const Json saved = parse_json(json_text(result_settings(config)), "saved");
  EXPECT_EQ(with_recorded_settings(load_config("", {}), saved, "saved").data.template_kwargs, expected);
}

TEST(Yaml, ALongKeyIsReadBack) {
  Config config = load_config("", {});
  config.adapter.rank_pattern = {{std::string(2000, 'a'), 2}, {"b", 3}};
  EXPECT_EQ(reloaded(config).adapter.rank_pattern, config.adapter.rank_pattern);
}

TEST(Limits, ANumberPastOneIsRefusedWithIt) {
  const std::array<const char*, 4> cases[] = {
      // A key, a value within its limits, one beyond them, and what the refusal says.
      {"train.epochs", "1e9", "1e19", "limit: 1000000000"},
      {"train.max_steps", "2147483647", "1e19", "limit of 2147483647"},
      {"train.seed", "9223372036854775807", "9223372036854775808", "limit of 9223372036854775807"},
      {"train.global_batch_size", "1e7", "2e9", "limit of 10000000"},
      {"train.time_limit", "365d", "1e19", "a duration"},
      {"parallel.timeout", "365d", "99999999d", "limit of 31 years"},
      {"optimizer.warmup_steps", "1e9", "1e19", "limit: 2147483647"},
      {"optimizer.learning_rate", "0", "1e-300", "limit: 1.2e-38"},
      {"optimizer.eps", "1e-30", "1e-50", "limits: 1.2e-38"},
      {"optimizer.betas", "[0.9, 0.9999999]", "[0.9, 0.99999999999]", "below 1"},
      {"optimizer.max_grad_norm", "0", "1e-50", "limits: 1.2e-38"},
      {"optimizer.weight_decay", "0", "1e39", "to 3.4e+38"},
      {"precision.loss_scale.initial", "1e38", "1e39", "to 3.4e+38"},
      {"precision.loss_scale.minimum", "1e-3", "1e-50", "limits: 1e-06"},
      {"adapter.r", "65536", "2e9", "limit of 65536"},
      {"adapter.rank_pattern", "{q: 65536}", "{q: 2e9}", "limit: 65536"},
      {"adapter.lora_alpha", "1e5", "1e-50", "limits: 1e-12"},
      {"adapter.alpha_pattern", "{q: 1e5}", "{q: 1e39}", "to 1e+12"},
      {"adapter.trainable_token_indices", "[5]", "[1e19]", "limit of 2147483647"},
  };
  for (const auto& entry : cases) {
    const std::string key = entry[0];
    EXPECT_NO_THROW(load_config("", {key + "=" + entry[1]})) << key;
    EXPECT_THAT(refusal([&] { load_config("", {key + "=" + entry[2]}); }),
                AllOf(HasSubstr(key), HasSubstr(entry[3])));
  }
  EXPECT_THAT(refusal([] { load_config("", {"adapter={type: oft, num_cayley_neumann_terms: 2e9}"}); }),
              HasSubstr("limit of 100"));
}

}  // namespace
}  // namespace upcast
