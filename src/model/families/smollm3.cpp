// SmolLM3 is Llama with some layers that have no RoPE.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  const LlamaDefaults defaults{.kv_heads = 4, .theta = 2e6, .tied = true, .padding_row = 128004};
  return llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.mlp.bias = config.flag("mlp_bias", false);
    // Despite the key's name, 1 means that the layer has RoPE.
    const Json entry = config.of_layer("no_rope_layers", layer.index, {0, 1});
    const bool turns =
        entry.is_null() ? (layer.index + 1) % config.size("no_rope_layer_interval", 4) != 0 : entry == 1;
    if (!turns) layer.attention.rope.reset();
    layer.read_window(config, config.flag("use_sliding_window", false) ? sliding_window(config, 0) : 0,
                      !turns);
  });
}

}  // namespace

Family smollm3() {
  return {.type = "smollm3",
          .models = "SmolLM3",
          .architecture = "SmolLM3ForCausalLM",
          .read = read,
          .positions = 32768,
          .has_windows = true};
}

}  // namespace upcast::families
