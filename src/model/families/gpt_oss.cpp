// gpt-oss: attention with sinks, in which every other layer slides, and experts with biases and a clamped
// SwiGLU.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  config.require("swiglu_limit", 7);
  config.require("swiglu_alpha", 1.702);
  const LlamaDefaults defaults{.kv_heads = 8, .head_dim = 64, .eps = 1e-5, .theta = 150000};
  return llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.attention.input_bias = layer.attention.output_bias = config.flag("attention_bias", true);
    layer.attention.sinks = layer.name + ".self_attn.sinks";
    layer.read_window(config, sliding_window(config, 128), layer.index % 2 == 0);
    // A softmax over the chosen logits is the whole softmax, renormalised.
    ExpertsSpec& experts = layer.read_experts(config, {.width = "intermediate_size"});
    experts.activation = kernels::Activation::clamped_swiglu;
    experts.transposed = experts.bias = experts.router.bias = true;
    experts.router.module = "router";
  });
}

void settle(Json& config) {
  supply_rope(config, {{"rope_type", "yarn"}, {"factor", 32.0}, {"truncate", false}, {kTrainedLength, 4096}});
  settle_rope(config);
}

}  // namespace

Family gpt_oss() {
  return {
      .type = "gpt_oss",
      .models = "gpt-oss",
      .architecture = "GptOssForCausalLM",
      .read = read,
      .positions = 131072,
      .has_windows = true,
      .settle = settle,
      .synonyms = {{"num_local_experts", "num_experts", true}, {"num_experts_per_tok", "experts_per_token"}}};
}

}  // namespace upcast::families
