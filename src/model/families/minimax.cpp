// MiniMax-M2: QK norms over all the heads, RoPE on part of each head, and experts with sigmoid routing.
#include <cmath>

#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  config.require("scoring_func", "sigmoid");
  if (config.integer("shared_intermediate_size", 0) != 0)
    config.refuse("shared_intermediate_size", "there is no shared expert");
  const LlamaDefaults defaults{.kv_heads = 8, .head_dim = 128, .theta = 5e6, .partial_rotation = true};
  return llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.add_query_key_norms(/*span_heads=*/true);
    RouterSpec& router = layer.read_block_sparse_experts(config).router;
    router.sigmoid = true;
    router.choice_bias = "e_score_correction_bias";
  });
}

// MiniMax-M2's own code applies RoPE to rotary_dim channels. transformers knows only partial_rotary_factor.
void settle(Json& config) {
  settle_rope(config);
  const Json head = states(config, "head_dim") ? config["head_dim"] : Json(128);
  const Json channels = value_of(config, "rotary_dim");
  if (!head.is_number_integer() || head < 1 || head > 1 << 30) return;
  const auto width = head.get<double>();
  Json share = value_of(config, kRotaryShare);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (states(value_of(config, key), kRotaryShare)) share = config[key][kRotaryShare];
  }
  if (share.is_number() && share > 0 && share <= 1) {
    if (share < 1 || states(config, "rotary_dim"))
      config["rotary_dim"] = static_cast<int64_t>(width * share.get<double>());
  } else if (share.is_null() && channels.is_number_integer() && channels > 0 && channels < head) {
    const double exact = channels.get<double>() / width;
    // Readers multiply and truncate.
    config[kRotaryShare] = width * exact < channels.get<double>() ? std::nextafter(exact, 1.0) : exact;
  }
}

}  // namespace

Family minimax_m2() {
  return {.type = "minimax_m2",
          .models = "MiniMax-M2",
          .architecture = "MiniMaxM2ForCausalLM",
          .read = read,
          .positions = 196608,
          .settle = settle,
          .synonyms = {{"num_local_experts", "num_experts", true}}};
}

}  // namespace upcast::families
