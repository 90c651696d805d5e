#include "src/config/config.h"

#include <cstdlib>

#include "src/config/reference.h"
#include "src/config/settings.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Config from_text(std::string_view yaml, const std::vector<std::string>& overrides = {}) {
  const ScratchFolder folder;
  return load_config(folder.write("lora.yaml", yaml), overrides);
}

Config with(const std::vector<std::string>& overrides) {
  return load_config("", overrides);
}

TEST(Config, OutputFollowsTheFileName) {
  EXPECT_EQ(with({}).output, fs::current_path() / "runs/run");
  EXPECT_EQ(from_text("").output, fs::current_path() / "runs/lora");
  EXPECT_EQ(with({"output=/a/b/"}).merge.output, "/a/b/merged");
}

TEST(Config, SpellingsOfANumberAreEqual) {
  for (const std::string text : {"2e-4", "2.0e-4", "0.0002", "+.0002", "'2E-4'"}) {
    EXPECT_EQ(with({"optimizer.learning_rate=" + text}).optimizer.learning_rate, 2e-4) << text;
  }
  for (const std::string text : {"1000", "1_000", "1e3", "1000.0"}) {
    EXPECT_EQ(with({"train.max_steps=" + text}).train.max_steps, 1000) << text;
  }
  EXPECT_EQ(with({"train.seed=9007199254740993"}).train.seed, 9007199254740993);
}

TEST(Config, TextThatLooksLikeANumberStaysText) {
  const Config config = from_text("model: {revision: 0012e45, new_tokens: [007, no]}");
  EXPECT_EQ(config.model.revision, "0012e45");
  EXPECT_THAT(config.model.new_tokens, ElementsAre(FieldsAre("007", ""), FieldsAre("no", "")));
}

TEST(Config, Durations) {
  EXPECT_EQ(with({"train.time_limit=3h50m"}).train.time_limit, 230min);
  EXPECT_EQ(with({"parallel.timeout=1.5s"}).parallel.timeout, 1500ms);
  EXPECT_EQ(with({"parallel.timeout=90"}).parallel.timeout, 90s);
}

TEST(Config, PathsAreRelativeToWhereTheyAreWritten) {
  const ScratchFolder folder;
  folder.write("configs/local/config.json", "{}");
  const fs::path file = folder.write("configs/a.yaml",
                                     "model: {path: local, tokenizer: org/name}\n"
                                     "data: {train: [../x.jsonl, 'hf://datasets/a/b/c.csv']}\n");
  const Config config = load_config(file, {"data.eval=*.jsonl"});
  EXPECT_EQ(config.model.path, folder / "configs/local");
  EXPECT_EQ(config.model.tokenizer, "org/name");
  EXPECT_THAT(config.data.train.at(0).files, ElementsAre(folder / "x.jsonl", "hf://datasets/a/b/c.csv"));
  EXPECT_THAT(config.data.eval.sources.at(0).files, ElementsAre(fs::current_path() / "*.jsonl"));
}

TEST(Config, OverridesWinAndNullRestoresTheDefault) {
  const Config config =
      from_text("adapter:\n  r: 4\n  lora_alpha: 4\ndata: {columns: {prompt: a, completion: b}}\n",
                {"adapter.r=2", "adapter.r=8", "adapter.lora_alpha=", "data.columns.prompt=c",
                 "optimizer={betas: [0.5, 0.6], max_grad_norm: null}"});
  EXPECT_EQ(config.adapter.r, 8);
  EXPECT_EQ(config.adapter.lora_alpha, 32);
  EXPECT_EQ(config.data.columns, (std::map<std::string, std::string>{{"prompt", "c"}, {"completion", "b"}}));
  EXPECT_EQ(config.optimizer.betas, std::pair(0.5, 0.6));
  EXPECT_EQ(config.optimizer.max_grad_norm, 0);
  EXPECT_EQ(config.set_at.at("adapter.r"), "command line");
  EXPECT_FALSE(config.set_at.contains("adapter.lora_alpha"));
}

TEST(Config, EachAdapterTypeHasItsOwnDefaults) {
  EXPECT_EQ(with({"adapter.type=loha"}).adapter.r, 8);
  EXPECT_EQ(with({"adapter.type=oft"}).adapter.r, 0);
  EXPECT_EQ(with({"adapter.type=oft", "adapter.r=4"}).adapter.oft_block_size, 0);
  EXPECT_EQ(with({"adapter.type=oft", "adapter.bias=oft_only"}).adapter.bias, TrainedBias::adapted_only);
}

TEST(Config, EachObjectiveHasItsOwnDefaults) {
  EXPECT_EQ(with({"objective.type=dpo"}).optimizer.learning_rate, 1e-5);
  EXPECT_EQ(with({"objective.type=dpo", "optimizer.learning_rate=2e-4"}).optimizer.learning_rate, 2e-4);
  EXPECT_THAT(with({"objective.type=kto"}).objective.loss_type, ElementsAre(LossType::kto));
  EXPECT_THAT(with({"objective.type=reward", "objective.beta=0.1", "adapter.modules_to_save=[score, norm]"})
                  .adapter.modules_to_save,
              ElementsAre("norm"));
}

TEST(Config, AnchorsAndMergeKeysWork) {
  const Config config =
      from_text("data: {train: &files [/a], eval: *files}\nadapter: {<<: {r: 2, lora_alpha: 3}, r: 4}");
  EXPECT_THAT(config.data.eval.sources.at(0).files, ElementsAre("/a"));
  EXPECT_EQ(config.adapter.r, 4);
  EXPECT_EQ(config.adapter.lora_alpha, 3);
}

TEST(Config, EncodingsAndLineEndsMakeNoDifference) {
  const std::string plain = "# note\ntrain:\n  seed: 7\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : plain) utf16 += {c, '\0'};
  for (const std::string& text :
       {"\xef\xbb\xbf" + plain, utf16, "---\n" + plain + "...\n",
        std::string("# note\r\ntrain:\r\n  seed: 7"), std::string("# note\rtrain:\r  seed: 7\r")}) {
    EXPECT_EQ(from_text(text).train.seed, 7) << text;
  }
}

TEST(Config, MistakesGiveTheLineAndTheRemedy) {
  const std::pair<const char*, const char*> cases[] = {
      {"optimizer:\n  learning_rat: 1",
       ":2: unknown key 'optimizer.learning_rat'. Did you mean 'optimizer.learning_rate'?"},
      {"\ntrain:\n  learning_rate: 1",
       ":3: unknown key 'train.learning_rate'. Did you mean 'optimizer.learning_rate'?"},
      {"optimiser: {eps: 1}", ":1: unknown key 'optimiser'. Did you mean 'optimizer'?"},
      {"num_train_epochs: 3", "Did you mean 'train.epochs'?"},
      {"adapter:\n  r: 1\n  r: 2", ":3: the key 'r' is repeated: it is on line 2 too"},
      {"adapter: {r: 1}\nadapter.r: 2", ":2: adapter.r is repeated"},
      {"adapter:\n  r: many", ":2: adapter.r must be a whole number"},
      {"adapter:\n  r: 1.5", "found '1.5'"},
      {"adapter:\n  r: 0", ":2: adapter.r must be 1 or more"},
      {"objective: {beta: 0.2}",
       "objective.beta is a key of dpo, orpo, simpo, kto, and objective.type is sft"},
      {"objective: {type: dpo, loss_type: sigmod}", "Did you mean 'sigmoid'?"},
      {"objective: {type: dpo, loss_type: kto}", "needs objective.type=kto"},
      {"objective: {type: kto, loss_type: ipo}", "must be kto or apo_zero_unpaired"},
      {"objective: {type: dpo, loss_weights: [1, 2]}", "Give one weight for each"},
      {"objective: {type: dpo, loss_type: exo_pair}", "label_smoothing must be above 0"},
      {"objective: {type: simpo, label_smoothing: 0.5}", "must be below 0.5"},
      {"objective: {type: kto}\ntrain: {global_batch_size: 1}", "must be 2 or more for KTO"},
      {"objective: {type: classify, labels: [a, b, a]}", "lists a name twice"},
      {"objective: {type: reward}\ngenerate: {samples: 1}", "needs a model that writes text"},
      {"adapter: {lora_dropout: 1}", "from 0 to below 1"},
      {"optimizer: {learning_rate: .nan}", "must be a number"},
      {"optimizer: {learning_rate: inf}", "must be a number"},
      {"optimizer: {betas: [0.9]}", "found ['0.9']"},
      {"optimizer: {schedule: cosin}",
       "must be cosine, linear, constant or wsd; found 'cosin'. Did you mean 'cosine'?"},
      {"model: gpt2", ":1: model is a section with keys such as model.path"},
      {"data: {eval: 2}", "a fraction between 0 and 1"},
      {"train: {time_limit: 3 hours}", "a duration such as"},
      {"adapter: {target_modules: '(q'}", "is not a regular expression"},
      {"adapter:\n  type: loha\n  lora_alpha: 8",
       ":3: adapter.lora_alpha is a key of lora, and adapter.type is loha"},
      {"adapter:\n  use_dora: true\n  lora_bias: true",
       ":3: adapter.lora_bias cannot be used with adapter.use_dora"},
      {"adapter: {target_parameters: [a], lora_dropout: 0.1}",
       "cannot be used with adapter.target_parameters"},
      {"adapter: {layers_to_transform: [0]}", "needs a list in adapter.target_modules"},
      {"adapter: {target_modules: []}", "nothing would be adapted"},
      {"adapter: {type: oft, r: 4, oft_block_size: 4}", "exactly one"},
      {"precision:\n  loss_scale: {minimum: 1e9}", ":2: precision.loss_scale.initial is 65536, below"},
      {"optimizer: {warmup_steps: 2.5}", "a whole number, or a fraction below 1"},
      {"train: {eval_every: 5}", "needs data.eval"},
      {"train: {early_stopping: 2}", "train.eval_every or train.eval_strategy"},
      {"checkpoint: {allow_changes: [max_steps]}", "Did you mean 'train.max_steps'?"},
      {"output: \"runs/a\ntrain:\n  seed: 1\n", "a quotation is never closed"},
      {"train:\n\tseed: 1\n  epochs: 2: 3", "tabs"},
      {"train: {seed: 1}\n---\ntrain: {seed: 2}", ":3: a second YAML document"},
      {"output: !env HOME", "the tag"},
      {"output: caf\xe9", "not UTF-8"},
      {"adapter:\n  r:\u00a08\n  bias: all", "no-break spaces"},
      {"- a", "a config is a map"},
      {",", "not valid YAML"},
      {"output: &a [*a]", "the value that contains it"},
  };
  for (const auto& [text, expected] : cases) {
    const char* yaml = text;
    EXPECT_THAT(refusal([&] { from_text(yaml); }), AllOf(HasSubstr("lora.yaml"), HasSubstr(expected)))
        << text;
  }
}

TEST(Config, AllProblemsComeTogether) {
  EXPECT_THAT(refusal([] { from_text("sed: 1\ntrain: {epochs: -1}", {"nonsense", "adapter.r=["}); }),
              AllOf(HasSubstr("4 problems"), HasSubstr("train.epochs"), HasSubstr("expected key=value")));
  EXPECT_THAT(refusal([] { require_key(with({}), "model.path"); }), HasSubstr("model.path is required"));
}

TEST(Config, SizeAndDepthAreBounded) {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int level = 1; level < 30; ++level) {
    bomb += fmt::format("a{0}: &a{0} [{1}, {1}, {1}, {1}, {1}, {1}, {1}, {1}]\n", level,
                        fmt::format("*a{}", level - 1));
  }
  EXPECT_THAT(refusal([&] { from_text(bomb); }), HasSubstr("aliases expanded"));
  EXPECT_THAT(refusal([] { from_text("a: " + std::string(5000, '[')); }), HasSubstr("levels deep"));
  EXPECT_THAT(refusal([] { from_text(std::string(2 << 20, '#')); }), HasSubstr("over the limit of 1.0 MiB"));
}

constexpr const char* kUnusual = R"(
model: {path: /m, new_tokens: ["<a>", "yes", "é: #\n", {token: "1e3", like: b}], storage: nf4}
adapter:
  target_modules: '.*\.(q|v)_proj'
  rank_pattern: {z: 2, 'a\.b': 3}
  alpha_pattern: {z: 0.5}
  trainable_token_indices: {embed_tokens: [3, 1]}
  init_lora_weights: gaussian
data: {train: /d, eval: 0.1, template_kwargs: {b: [1, "2", null], a: false}}
train: {time_limit: 1d90s, recompute: no, epochs: 0.25}
optimizer: {eps: 1e-12}
parallel: {shard_size: 4}
checkpoint: {keep: all, from: 30}
merge: {dtype: source}
)";

TEST(Config, TheResolvedFileLoadsAsTheSame) {
  for (const char* text :
       {"", kUnusual, "adapter: {type: oft, r: 2, bias: oft_only}", "adapter: {type: lokr}"}) {
    const Config config = from_text(text);
    EXPECT_EQ(config_yaml(from_text(config_yaml(config))), config_yaml(config));
  }
  const Config config = from_text(config_yaml(from_text(kUnusual)));
  EXPECT_THAT(config.model.new_tokens, ElementsAre(FieldsAre("<a>", ""), FieldsAre("yes", ""),
                                                   FieldsAre("é: #\n", ""), FieldsAre("1e3", "b")));
  EXPECT_THAT(config.adapter.rank_pattern, ElementsAre(testing::Pair("z", 2), testing::Pair("a\\.b", 3)));
  EXPECT_EQ(config.data.template_kwargs, R"({"b":[1,"2",null],"a":false})");
  EXPECT_EQ(config.train.time_limit, 24h + 90s);
  EXPECT_EQ(config.checkpoint.keep, std::nullopt);
}

TEST(Config, ARunFolderCanMove) {
  const ScratchFolder folder;
  folder.write("moved/config.yaml",
               config_yaml(from_text(kUnusual, {"output=/old/place"})) + "train.stop_after_steps: 3\n");
  const Config config = load_config(folder / "moved", {"train.seed=1"});
  EXPECT_EQ(config.output, folder / "moved");
  EXPECT_EQ(config.merge.output, folder / "moved/merged");
  EXPECT_EQ(config.export_adapter.output, folder / "moved/adapter");
  EXPECT_EQ(config.checkpoint.from.kind, CheckpointChoice::Kind::unset);
  EXPECT_EQ(config.train.stop_after_steps, std::nullopt);
  EXPECT_THAT(config.set_at, ElementsAre(testing::Key("train.seed")));
  EXPECT_THAT(refusal([&] { load_config(folder.path(), {}); }), HasSubstr("not a run folder"));
}

std::vector<std::string> changes_from(const Json& saved, const Config& config) {
  std::vector<std::string> lines;
  for (const auto& [key, how] : changed_settings(saved, result_settings(config)))
    lines.push_back(fmt::format("{}: {}", key, how));
  return lines;
}

TEST(Settings, OnlyResultChangingKeysCount) {
  const Json saved = parse_json(json_text(result_settings(from_text(kUnusual))), "saved");
  const auto changes = [&](const std::vector<std::string>& overrides) {
    return changes_from(saved, from_text(kUnusual, overrides));
  };
  EXPECT_THAT(changes({"model.path=/other", "data.train=/e", "train.micro_batch_tokens=8", "output=x"}),
              IsEmpty());
  EXPECT_THAT(changes({"train.seed=1", "data.eval=/file"}),
              ElementsAre("data.eval: was 0.1, now [/file]", "train.seed: was 0, now 1"));
  EXPECT_THAT(changes({"adapter.rank_pattern={'a\\.b': 3, z: 2}"}), ElementsAre(HasSubstr("rank_pattern")));
}

TEST(Settings, AKeyNewerThanTheCheckpointHadItsDefault) {
  Json saved = result_settings(with({}));
  saved.erase("data.shuffle");
  EXPECT_THAT(changes_from(saved, with({})), IsEmpty());
  EXPECT_THAT(changes_from(saved, with({"data.shuffle=false"})),
              ElementsAre("data.shuffle: was true, now false"));
}

TEST(Settings, WhatTheUserDoesNotNameIsAsRecorded) {
  for (const char* text :
       {kUnusual, "adapter: {type: oft, r: 2, bias: oft_only}", "precision: {compute: fp16}"}) {
    const Json saved = result_settings(from_text(text));
    EXPECT_EQ(result_settings(with_recorded_settings(with({"precision.compute=auto"}), saved, "saved")),
              saved);
  }
  const Json saved = result_settings(with({"train.max_steps=5", "train.seed=3", "optimizer.eps=1"}));
  const Config config =
      with_recorded_settings(with({"train.max_steps=", "train.seed=4", "train.trace=true"}), saved, "saved");
  EXPECT_THAT(changes_from(saved, config),
              ElementsAre("train.max_steps: was 5, now null", "train.seed: was 3, now 4"));
  EXPECT_TRUE(config.train.trace);
}

TEST(Settings, ACheckpointSuppliesTheModelAndAdapter) {
  const Json saved =
      result_settings(with({"model.path=/m", "model.storage=nf4", "adapter.type=lokr", "adapter.r=2"}));
  const auto trained = [&](const std::vector<std::string>& overrides) {
    return with_trained_settings(with(overrides), saved, "the checkpoint");
  };
  const Config config = trained({"adapter.r=2"});
  EXPECT_EQ(config.model.path, "/m");
  EXPECT_EQ(config.model.storage, Storage::nf4);
  EXPECT_EQ(config.adapter.type, AdapterType::lokr);
  EXPECT_EQ(trained({"model.path=/moved"}).model.path, "/moved");
  EXPECT_THAT(
      refusal([&] { trained({"model.storage=auto", "adapter.lora_alpha=32"}); }),
      AllOf(HasSubstr("model.storage is auto, but the checkpoint has nf4"), HasSubstr("is of type lokr")));
}

// After a change to the schema, run this test with UPCAST_UPDATE_DOCS=1.
TEST(Reference, TheManualMatchesTheSchema) {
  const std::string page = contents_of("docs/config.md");
  constexpr std::string_view kMark = "<!-- The rest is generated from src/config/schema.cpp. -->\n";
  ASSERT_THAT(page, HasSubstr(kMark));
  const std::string expected = page.substr(0, page.find(kMark) + kMark.size()) + config_reference();
  if (std::getenv("UPCAST_UPDATE_DOCS") != nullptr) write_file("docs/config.md", expected);
  EXPECT_EQ(contents_of("docs/config.md"), expected);
  EXPECT_THAT(config_help(), HasSubstr("  train.global_batch_size=16 "));
}

}  // namespace
}  // namespace upcast
