// Phi-3 is Llama with Q, K and V in one module, and gate and up in another. Its long models use LongRoPE.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  const LlamaDefaults defaults{.eps = 1e-5, .padding_row = 32000, .partial_rotation = true};
  ModelSpec spec = llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.attention.inputs = {layer.name + ".self_attn.qkv_proj"};
    layer.read_window(config, sliding_window(config, 0));
    layer.mlp.inputs = {layer.name + ".mlp.gate_up_proj"};
    layer.mlp.fused_gate = true;
  });
  spec.window_is_shared = config.has("sliding_window");
  return spec;
}

// Early configs call LongRoPE su or yarn. transformers takes the trained length from the top level alone.
void settle(Json& config) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Json rope = value_of(config, key);
    for (const char* type : {"rope_type", "type"}) {
      if (value_of(rope, type) == "su" || value_of(rope, type) == "yarn") config[key][type] = "longrope";
    }
    supply(config, kTrainedLength, value_of(rope, kTrainedLength));
  }
  supply(config, kTrainedLength, 4096);
  settle_rope(config);
}

}  // namespace

Family phi3() {
  return {.type = "phi3",
          .models = "Phi-3 and 3.5 mini, Phi-3 medium, Phi-4 and Phi-4-mini",
          .architecture = "Phi3ForCausalLM",
          .read = read,
          .positions = 4096,
          .has_windows = true,
          .settle = settle};
}

}  // namespace upcast::families
