#include "src/config/config.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::MatchesRegex;
using testing::ThrowsMessage;

Config sweep_of(const std::string& yaml, const std::vector<std::string>& overrides = {}) {
  const ScratchFolder folder;
  return load_config(folder.write("grid.yaml", "output: /runs/grid\n" + yaml), overrides);
}

std::vector<std::string> names_in(const Config& sweep) {
  std::vector<std::string> names;
  names.reserve(sweep.members.size());
  for (const Config& member : sweep.members) names.push_back(member.output.lexically_relative(sweep.output));
  return names;
}

TEST(Sweep, HasEveryCombinationUnderAnySpelling) {
  for (const std::string yaml : {"sweep: {optimizer.learning_rate: [1e-4, 0.5], adapter.r: [4, 8]}",
                                 "sweep: {optimizer: {learning_rate: [0.0001, 5e-1]}, adapter: {r: [4, 8]}}",
                                 "sweep.optimizer.learning_rate: ['1e-4', .5]\nsweep.adapter.r: [4, 8.0]"}) {
    const Config sweep = sweep_of("adapter: {r: 2, lora_alpha: 3}\n" + yaml);
    EXPECT_THAT(names_in(sweep), ElementsAre("r-4_learning_rate-0.0001", "r-8_learning_rate-0.0001",
                                             "r-4_learning_rate-0.5", "r-8_learning_rate-0.5"));
    const Config& last = sweep.members.back();
    EXPECT_EQ(std::tuple(last.adapter.r, last.adapter.lora_alpha, last.optimizer.learning_rate),
              std::tuple(8, 3, 0.5));
    EXPECT_EQ(last.merge.output, last.output / "merged");
    EXPECT_THAT(last.members, IsEmpty());
  }
}

TEST(Sweep, ASectionTiesValuesTogether) {
  EXPECT_THAT(names_in(sweep_of("sweep: {adapter: [{r: 4, lora_alpha: 8}, {r: 8, lora_alpha: 16}]}")),
              ElementsAre("r-4_lora_alpha-8", "r-8_lora_alpha-16"));
}

TEST(Sweep, DefaultsFollowEachMember) {
  const Config sweep = sweep_of("merge: {output: /models}\nsweep: {objective.type: [sft, dpo]}");
  EXPECT_EQ(sweep.members[0].optimizer.learning_rate, 2e-4);
  EXPECT_EQ(sweep.members[1].optimizer.learning_rate, 1e-5);
  EXPECT_EQ(sweep.members[1].merge.output, "/models/type-dpo");
}

TEST(Sweep, TheCommandLineChangesOneEntryOrAll) {
  const std::string yaml = "sweep: {adapter.r: [4], train.seed: [1, 2]}";
  EXPECT_THAT(names_in(sweep_of(yaml, {"sweep.train.seed=[3]"})), ElementsAre("r-4_seed-3"));
  EXPECT_THAT(names_in(sweep_of(yaml, {"sweep.train.seed="})), ElementsAre("r-4"));
  EXPECT_THAT(names_in(sweep_of(yaml, {"sweep={train.epochs: [2]}"})), ElementsAre("epochs-2"));
  for (const std::string none : {"sweep=", "sweep={}"})
    EXPECT_THAT(sweep_of(yaml, {none}).members, IsEmpty());
}

TEST(Sweep, NamesAreDistinctSafeAndShort) {
  const auto alike = names_in(sweep_of("sweep: {data.train: [/a/x.jsonl, /b/x.jsonl]}"));
  ASSERT_THAT(alike, ElementsAre(MatchesRegex("train-x-[0-9a-f]{8}"), testing::Ne(alike[0])));
  EXPECT_THAT(names_in(sweep_of("sweep: {data.train: [/b/x.jsonl, /a/x.jsonl]}")),
              ElementsAre(alike[1], alike[0]));
  EXPECT_THAT(names_in(sweep_of("sweep: {adapter.target_modules: ['../\u00e9 .*', [" + std::string(300, 'q') +
                                "]]}")),
              ElementsAre("target_modules-..-.-", MatchesRegex("target_modules-q{85}-[0-9a-f]{8}")));
}

TEST(Sweep, RefusesWhatItCannotRun) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[1, 2]", "sweep must be a map"},
      {"{adapter.r: 4}", "must be a list of one value or more"},
      {"{adapter.r: []}", "must be a list of one value or more"},
      {"{lr: [1]}", "Did you mean 'optimizer.learning_rate'"},
      {"{adapter.r: [4, many]}", "grid.yaml:2: adapter.r must be"},
      {"{adapter.r: [4, 4.0]}", "two members with the same values"},
      {"{adapter.r: [4], adapter: [{r: 8}]}", "another entry of the sweep sets it too"},
      {"{adapter.r: [4], adapter: {r: [8]}}", "is repeated"},
      {"{model.path: [a, b]}", "share one base"},
      {"{parallel.shard_size: [1, 2]}", "share one job"},
      {"{output: [a, b]}", "a folder of its own"},
      {"{sweep: [{}]}", "sweep must be a map"},
      {"{train.seed: &s [1, 2, 3, 4, 5, 6], adapter.r: *s, train.epochs: *s}", "limit of 128"}};
  for (const auto& [sweep, message] : cases)
    EXPECT_THAT([&] { sweep_of("sweep: " + sweep); }, ThrowsMessage<InputError>(HasSubstr(message))) << sweep;
}

}  // namespace
}  // namespace upcast
