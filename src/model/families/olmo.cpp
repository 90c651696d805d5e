// OLMo 2 has a norm after each branch and none before it. Its query and key norms span all the heads.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  return llama_like(config, {.eps = 1e-5, .padding_row = 1}, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.add_query_key_norms(/*span_heads=*/true);
    layer.before_attention.reset();
    layer.after_attention = layer.norm("post_attention_layernorm");
    layer.before_mlp.reset();
    layer.after_mlp = layer.norm("post_feedforward_layernorm");
  });
}

}  // namespace

Family olmo2() {
  return {.type = "olmo2",
          .models = "OLMo 2",
          .architecture = "Olmo2ForCausalLM",
          .read = read,
          .positions = 2048};
}

}  // namespace upcast::families
