#include <gmock/gmock.h>

#include <cstdlib>

#include "src/model/families/first_reading.h"
#include "src/model/families/registry.h"

namespace upcast {
namespace {

Json first_read(const char* text) {
  return settled_config(config_as_first_read(Json::parse(text)));
}

TEST(ModelConfig, AStoppedRunKeepsTheValuesThatTheFirstReleaseTook) {
  const char* yarn = R"({"model_type": "qwen3", "rope_parameters": {"rope_theta": 1e6},
                         "rope_scaling": {"rope_type": "yarn", "factor": 4}})";
  EXPECT_EQ(settled_config(Json::parse(yarn))["rope_scaling"]["rope_theta"], 1e6);
  EXPECT_EQ(first_read(yarn).dump().find("rope_theta"), std::string::npos);
  EXPECT_EQ(first_read(R"({"model_type": "gpt2", "n_head": 3, "num_attention_heads": 6})")["n_head"], 3);
  EXPECT_EQ(first_read(R"({"model_type": "t5", "is_gated_act": true})")["feed_forward_proj"], "relu");
  EXPECT_FALSE(first_read(R"({"model_type": "gemma", "hidden_activation": "relu"})").contains("hidden_act"));
  EXPECT_EQ(first_read(R"({"model_type": "mixtral", "num_experts": 5})")["num_local_experts"], 5);
  EXPECT_EQ(first_read(R"({"model_type": "minimax_m2", "rotary_dim": 64,
                           "partial_rotary_factor": 1.0})")["partial_rotary_factor"],
            0.5);
}

TEST(ModelConfig, TheShareOfAHeadThatTurnsSurvivesTruncation) {
  for (int64_t head = 2; head <= 256; head += 2) {
    for (int64_t channels = 2; channels < head; channels += 2) {
      const Json settled =
          settled_config({{"model_type", "minimax_m2"}, {"head_dim", head}, {"rotary_dim", channels}});
      ASSERT_EQ(static_cast<int64_t>(settled["partial_rotary_factor"].get<double>() * head), channels);
      ASSERT_EQ(settled_config(settled), settled);
    }
  }
}

// After a change to the registry, run this test with UPCAST_UPDATE_DOCS=1.
TEST(Registry, TheManualListsEveryFamily) {
  constexpr std::string_view kMark = "<!-- The rest is generated from src/model/families/registry.cpp. -->\n";
  const fs::path path = "docs/models.md";
  const std::string page = read_file(path, 1 << 20);
  ASSERT_THAT(page, ::testing::HasSubstr(kMark));
  std::string expected =
      page.substr(0, page.find(kMark) + kMark.size()) + "\n| `model_type` | Models |\n|---|---|\n";
  for (const Family& family : all_families())
    expected += fmt::format("| `{}` | {} |\n", family.type, family.models);
  if (std::getenv("UPCAST_UPDATE_DOCS") != nullptr) write_file(path, expected);
  EXPECT_EQ(read_file(path, 1 << 20), expected);
}

TEST(Registry, TypesAreDistinctAndInOrder) {
  EXPECT_EQ(std::ranges::adjacent_find(all_families(), std::greater_equal(), &Family::type),
            all_families().end());
}

}  // namespace
}  // namespace upcast
