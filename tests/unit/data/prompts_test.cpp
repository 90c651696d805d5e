// The long-lived Python process behind generation. tests/data/test_data_prompts.py covers the kinds of
// record.
#include "src/data/prompts.h"

#include <gmock/gmock.h>

#include "src/support/json.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Generation : public testing::Test {
 protected:
  Generation() {
    config.cache_dir = scratch / "cache";
    make_folders(folders.model);
  }

  // 3 and 4 are the two bytes of an e with an acute accent.
  void write_tokenizer() const {
    const Json model = {{"type", "BPE"},
                        {"byte_fallback", true},
                        {"vocab", {{"</s>", 0}, {"a", 1}, {"b", 2}, {"<0xC3>", 3}, {"<0xA9>", 4}, {">", 5}}},
                        {"merges", Json::array()}};
    write_file(folders.model / "tokenizer.json", Json{{"version", "1.0"},
                                                      {"added_tokens", Json::array()},
                                                      {"decoder", {{"type", "ByteFallback"}}},
                                                      {"model", model}}
                                                     .dump());
    write_file(folders.model / "tokenizer_config.json", R"({"eos_token": "</s>"})");
    write_file(folders.model / "chat_template.jinja",
               "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ '>' * add_generation_prompt }}");
  }

  PreparedData prepare(DataParts parts = DataParts::kTokenizerOnly) const {
    return PreparedData::deserialize(find_or_build_data(config, folders, facts, {parts}).serialize());
  }

  ScratchFolder scratch;
  Config config;
  ModelFolders folders{scratch / "model", scratch / "model"};
  ModelFacts facts{.embedding_rows = 100, .context = 8};
};

TEST_F(Generation, TextGoesInAndComesOutWhole) {
  write_tokenizer();
  config.generate.prompts = {scratch.write("a.jsonl", R"({"question": "ab", "answer": "b"})")};
  Prompts prompts(config, facts, prepare());
  const Prompt prompt = prompts.read().at(0);
  EXPECT_THAT(prompt.ids, ElementsAre(1, 2, 0, 5));
  EXPECT_EQ(prompt.text, "ab");
  EXPECT_EQ(prompt.expected, "b");

  EXPECT_TRUE(prompts.takes_dialogues());
  EXPECT_THAT(refusal([&] { prompts.encode({{{"user", "aaaaaaaa"}}}); }),
              HasSubstr("the model's 8 positions"));
  EXPECT_THAT(prompts.encode({{{"user", "\u00e9"}}}), ElementsAre(3, 4, 0, 5));

  const std::vector<std::vector<int32_t>> answers = {{1, 0}, {}, {3, 4}};
  EXPECT_THAT(prompts.decode(answers), ElementsAre("a", "", "\u00e9"));
  std::vector<int32_t> ids;
  std::vector<std::string> pieces;
  std::string shown;
  for (const int32_t id : {1, 3, 4, 3, 4, 2, 3}) {
    ids.push_back(id);
    pieces.push_back(prompts.decode_more(ids, shown));
  }
  EXPECT_THAT(pieces, ElementsAre("a", "", "\u00e9", "", "\u00e9", "b", ""));
  EXPECT_EQ(prompts.decode_more(ids, shown, /*is_finished=*/true), "\uFFFD");
}

TEST_F(Generation, AHeldOutFractionGivesItsRecordsEvenThoseTooLongToScore) {
  std::string records;
  for (int id = 10; id < 30; ++id)
    records +=
        fmt::format(R"({{"input_ids": [{0}, 1{1}], "labels": [-100, 1{1}]}})", id, id % 2 ? ", 2" : "") +
        "\n";
  config.data.train = {{.files = {scratch.write("a.jsonl", records)}}};
  config.data.eval.fraction = 0.3;
  const TokenStore whole(*prepare(DataParts::kEvalOnly).eval);

  config.data.max_length = 2;
  config.data.overlong = Overlong::drop;
  ASSERT_LT(TokenStore(*prepare(DataParts::kEvalOnly).eval).size(), whole.size());
  for (const DataParts parts : {DataParts::kEvalOnly, DataParts::kTokenizerOnly}) {
    Prompts prompts(config, facts, prepare(parts));
    EXPECT_FALSE(prompts.has_tokenizer());
    const std::vector<Prompt> found = prompts.read();
    ASSERT_EQ(found.size(), 6);
    for (int index = 0; index < 6; ++index) {
      EXPECT_THAT(found[index].ids, ElementsAre(whole.example(index).ids[0]));
      EXPECT_EQ(found[index].origin, whole.origin(index));
    }
    EXPECT_EQ(prompts.read(2).size(), 2);
  }
}

TEST_F(Generation, ItSaysWherePromptsComeFrom) {
  EXPECT_THAT(refusal([&] { Prompts(config, facts, prepare()).read(); }), HasSubstr("generate.prompts"));
}

}  // namespace
}  // namespace upcast
