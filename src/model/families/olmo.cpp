// OLMo has a norm after each branch and none before it. Its query and key norms span all the heads. OLMo 3
// adds sliding layers, whose RoPE is never scaled.
#include "src/model/families/llama_like.h"
#include "src/model/families/rope.h"

namespace upcast::families {
namespace {

constexpr double kOlmo3Theta = 5e5;

void read_layer(const HfConfig& config, LlamaLayer& layer) {
  layer.read_attention_bias(config);
  layer.add_query_key_norms(/*span_heads=*/true);
  layer.add_norms_after_branches(/*keep_those_before=*/false);
}

ModelSpec read_olmo2(const HfConfig& config) {
  return llama_like(config, {.eps = 1e-5, .padding_row = 1},
                    [&](LlamaLayer& layer) { read_layer(config, layer); });
}

ModelSpec read_olmo3(const HfConfig& config) {
  ModelSpec spec =
      llama_like(config, {.eps = 1e-5, .padding_row = 1, .own_ropes = true}, [&](LlamaLayer& layer) {
        read_layer(config, layer);
        const int64_t window = sliding_window(config, 4096);
        if (window == 0) config.refuse("sliding_window", "OLMo 3 needs a window");
        layer.read_window(config, window, (layer.index + 1) % 4 != 0);
        layer.attention.rope = layer.attention.window > 0 ? 1 : 0;
      });
  for (const char* type : {"full_attention", "sliding_attention"}) {
    spec.ropes.push_back(
        make_rope(config, rope_of_layer_type(config, type, config.number("rope_theta", kOlmo3Theta)),
                  spec.layers<AttentionLayerSpec>().front()->head_dim, /*may_be_partial=*/false));
  }
  return spec;
}

// transformers gives rope_theta to the full layers alone, and leaves the sliding ones their default.
void settle_olmo3(Json& config) {
  settle_layered_rope(config);
  const Json theta = value_of(config, "rope_theta");
  if (theta.is_null() || theta == kOlmo3Theta || states(config, "rope_parameters")) return;
  const Json plain = {{"rope_type", "default"}, {"rope_theta", theta}};
  config["rope_parameters"] = {{"full_attention", plain}, {"sliding_attention", plain}};
  settle_layered_rope(config);
}

}  // namespace

Family olmo2() {
  return {.type = "olmo2",
          .models = "OLMo 2",
          .architecture = "Olmo2ForCausalLM",
          .read = read_olmo2,
          .positions = 2048};
}

Family olmo3() {
  return {.type = "olmo3",
          .models = "OLMo 3",
          .architecture = "Olmo3ForCausalLM",
          .read = read_olmo3,
          .positions = 2048,
          .has_windows = true,
          .has_rope_by_layer_type = true,
          .settle = settle_olmo3};
}

}  // namespace upcast::families
