#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  return llama_like(config, {}, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.mlp.bias = config.flag("mlp_bias", false);
  });
}

}  // namespace

Family llama() {
  return {.type = "llama",
          .models = "Llama 1 to 3, SmolLM and SmolLM2",
          .architecture = "LlamaForCausalLM",
          .read = read,
          .positions = 2048};
}

}  // namespace upcast::families
