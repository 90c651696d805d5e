// From files to a TokenStore, through the real Python package. tests/data covers formats and labels.
#include "src/data/prepare.h"

#include <gmock/gmock.h>

#include "src/support/files.h"
#include "src/support/json.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Prepare : public testing::Test {
 protected:
  Prepare() {
    config.cache_dir = scratch / "cache";
    make_folders(folders.model);
  }

  // Ids 0 to size - 1 are the words w0, w1, ...
  static void write_tokenizer(const fs::path& folder, int size) {
    Json vocabulary;
    for (int id = 0; id < size; ++id) vocabulary[fmt::format("w{}", id)] = id;
    make_folders(folder);
    write_file(folder / "tokenizer.json",
               Json{{"version", "1.0"},
                    {"added_tokens", Json::array()},
                    {"pre_tokenizer", {{"type", "WhitespaceSplit"}}},
                    {"model", {{"type", "WordLevel"}, {"vocab", vocabulary}, {"unk_token", "w0"}}}}
                   .dump());
    write_file(folder / "tokenizer_config.json", R"({"eos_token": "w1", "pad_token": "w2"})");
  }

  PreparedData prepare(DataParts parts = DataParts::kTrainAndEval) const {
    return PreparedData::deserialize(prepare_data(config, folders, facts, {parts}).serialize());
  }

  ScratchFolder scratch;
  Config config;
  ModelFolders folders{scratch / "model", scratch / "model"};
  ModelFacts facts{.embedding_rows = 10};
};

TEST_F(Prepare, RecordsOfIdsAreUsedAsTheyAre) {
  config.data.train = {
      {.files = {scratch.write("a.jsonl", "{\"input_ids\": [5, 6, 7], \"labels\": [1, -100, 9]}\n"),
                 scratch.write("b.jsonl", "\n{\"input_ids\": [3, 5]}\n{\"input_ids\": [4]}\n")}}};
  const PreparedData data = prepare();
  EXPECT_FALSE(data.eval);
  EXPECT_TRUE(data.tokenizer.folder.empty());

  const TokenStore store(*data.train);
  EXPECT_THAT(store.token_counts(), ElementsAre(3, 2, 1));
  EXPECT_THAT(store.supervised_counts(), ElementsAre(1, 1, 0));
  EXPECT_THAT(store.example(0).ids, ElementsAre(5, 6, 7));
  EXPECT_THAT(store.example(0).labels, ElementsAre(1, -100, 9));
  EXPECT_THAT(store.example(1).labels, ElementsAre(3, 5));
  EXPECT_EQ(store.origin(1), config.data.train[0].files[1] + ":2");
  EXPECT_THAT(store.used_ids(), ElementsAre(3, 4, 5, 6, 7));

  facts.embedding_rows = 9;
  EXPECT_THAT(refusal([&] { prepare(); }), HasSubstr("a.jsonl:1: the field 'labels'"));
}

TEST_F(Prepare, ADamagedStoreIsBuiltAgain) {
  config.data.train = {{.files = {scratch.write("a.jsonl", R"({"input_ids": [5, 6]})")}}};
  const fs::path store = prepare().train->sources.at(0).path;
  fs::resize_file(store, fs::file_size(store) / 2);
  EXPECT_THAT(TokenStore(*prepare().train).example(0).ids, ElementsAre(5, 6));
}

TEST_F(Prepare, AnEncoderDecoderCountsBothSequences) {
  facts.encoder_decoder = true;
  config.data.eval.sources = {
      {.files = {scratch.write("a.json", R"([{"input_ids": [5, 6, 7], "labels": [8, 1]}])")}}};
  const PreparedData data = prepare(DataParts::kEvalOnly);
  EXPECT_FALSE(data.train);
  const TokenStore store(*data.eval);
  EXPECT_THAT(store.token_counts(), ElementsAre(5));
  EXPECT_THAT(store.supervised_counts(), ElementsAre(2));
  EXPECT_THAT(store.used_ids(), ElementsAre(1, 5, 6, 7, 8));
  EXPECT_EQ(store.origin(0), config.data.eval.sources[0].files[0] + ", record 1");
}

TEST_F(Prepare, EvaluationDataIsNumberedWithTheTrainingDatasClasses) {
  const auto labelled = [&](const char* name, std::initializer_list<const char*> labels) {
    std::string lines;
    for (const char* label : labels)
      lines += Json{{"input_ids", {5, lines.size() % 7}}, {"label", label}}.dump() + "\n";
    return scratch.write(name, lines);
  };
  config.objective.type = ObjectiveType::classify;
  config.data.train = {{.files = {labelled("train.jsonl", {"c", "a", "b"})}}};
  config.data.eval.sources = {{.files = {labelled("eval.jsonl", {"c", "b"})}}};
  const PreparedData data = prepare();
  EXPECT_THAT(data.labels, ElementsAre("a", "b", "c"));
  EXPECT_FALSE(data.pad_token);

  const PreparedData alone = prepare(DataParts::kEvalOnly);
  EXPECT_THAT(alone.labels, ElementsAre("b", "c"));
  EXPECT_NE(alone.eval->fingerprint(), data.eval->fingerprint());
  config.objective.labels = data.labels;
  EXPECT_EQ(prepare(DataParts::kEvalOnly).eval->sources.at(0).path, data.eval->sources.at(0).path);
}

TEST_F(Prepare, AScorerLearnsItsTokenizersPadAndEndTokens) {
  write_tokenizer(folders.model, 10);
  config.objective.type = ObjectiveType::reward;
  config.model.pad_token = "w7";
  const PreparedData data = prepare(DataParts::kTokenizerOnly);
  EXPECT_EQ(data.pad_token, 7);
  EXPECT_EQ(data.eos_token, 1);

  const DataRequest as_recorded{DataParts::kTokenizerOnly, {.tokenizer = data.tokenizer.files}};
  EXPECT_EQ(find_or_build_data(config, folders, facts, as_recorded).pad_token, 7);
}

TEST_F(Prepare, TheFingerprintFollowsTheTokensAlone) {
  write_tokenizer(folders.model, 10);
  config.data.train = {{.files = {scratch.write("a.txt", "w5 w6\n")}}};
  const std::string fingerprint = prepare().train->fingerprint();

  config.cache_dir = scratch / "other-cache";
  config.data.train = {{.files = {scratch.write("b.jsonl", R"({"input_ids": [5, 6, 1]})")}}};
  EXPECT_EQ(prepare().train->fingerprint(), fingerprint);
  scratch.write("b.jsonl", R"({"input_ids": [5, 7, 1]})");
  EXPECT_NE(prepare().train->fingerprint(), fingerprint);
}

TEST_F(Prepare, NewTokensTakeSpareRowsFirst) {
  write_tokenizer(folders.model, 9);
  config.model.new_tokens = {{"<a>"}, {"w3"}, {"<b>"}};
  const PreparedTokenizer tokenizer = prepare(DataParts::kTokenizerOnly).tokenizer;
  EXPECT_EQ(tokenizer.size, 11);
  EXPECT_THAT(tokenizer.new_token_ids, ElementsAre(9, 10));
  EXPECT_THAT(read_file(tokenizer.folder / "tokenizer.json", 1 << 20), HasSubstr("<b>"));
}

TEST_F(Prepare, ALargerTokenizerAddsWhatTheModelsOwnLacks) {
  write_tokenizer(folders.model, 8);
  folders.tokenizer = scratch / "larger";
  write_tokenizer(folders.tokenizer, 12);
  EXPECT_THAT(prepare(DataParts::kTokenizerOnly).tokenizer.new_token_ids, ElementsAre(8, 9, 10, 11));
}

TEST_F(Prepare, AnImageTokenBeyondTheTableDoesNotGrowIt) {
  write_tokenizer(folders.model, 10);
  write_file(folders.model / "tokenizer_config.json",
             R"({"eos_token": "w1", "extra_special_tokens": {"image_token": "<image>"}})");
  config.data.train = {{.files = {scratch.write("a.txt", "w5 w6\n")}}};
  const PreparedTokenizer tokenizer = prepare().tokenizer;
  EXPECT_EQ(tokenizer.size, 10);
  EXPECT_TRUE(tokenizer.new_token_ids.empty());
}

TEST_F(Prepare, LearnedPositionsCapTheLength) {
  facts.context = 3;
  facts.learned_positions = true;
  config.data.max_length = 4;
  config.data.train = {{.files = {scratch.write("a.jsonl", R"({"input_ids": [1, 2, 3, 4, 5]})")}}};
  testing::internal::CaptureStderr();
  EXPECT_THAT(TokenStore(*prepare().train).example(0).ids, ElementsAre(1, 2, 3));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("truncated to the model's 3 positions"));
}

TEST_F(Prepare, BadInputIsNamed) {
  const auto refused = [&](const std::string& train, const auto& message) {
    config.data.train = {{.files = {train}}};
    EXPECT_THAT(refusal([&] { prepare(); }), message);
  };
  refused(scratch / "absent.jsonl", HasSubstr("absent.jsonl does not exist"));
  refused(scratch / "*.csv", HasSubstr("matches no file"));
  refused(folders.model, HasSubstr("is a folder"));
  refused(scratch.write("empty.jsonl", "\n"), HasSubstr("there are no records"));
  refused(scratch.write("text.jsonl", R"({"text": "a"})"),
          AllOf(HasSubstr("text.jsonl:1"), HasSubstr("tokenizer")));
  config.model.new_tokens = {{"<a>"}};
  refused(scratch / "text.jsonl", HasSubstr("holds no tokenizer"));
}

}  // namespace
}  // namespace upcast
