// Qwen3-Next and Qwen3.5 alternate Gated DeltaNet with attention that has a gate on its output. Their norms
// store their gains minus 1, and their experts have a shared one with a gate of its own.
#include <fmt/format.h>

#include "src/model/families/llama_like.h"
#include "src/model/layers/delta_net.h"

namespace upcast::families {
namespace {

DeltaNetSpec read_delta_net(const HfConfig& config, const LlamaLayer& layer, bool grouped_inputs) {
  const DeltaNetSpec net{.module = layer.name + ".linear_attn",
                         .key_heads = config.size("linear_num_key_heads", 16),
                         .heads = config.size("linear_num_value_heads", 32),
                         .key_dim = config.size("linear_key_head_dim", 128),
                         .value_dim = config.size("linear_value_head_dim", 128),
                         .taps = config.size("linear_conv_kernel_dim", 4),
                         .activation = layer.mlp.activation,
                         .eps = layer.any_norm.eps,
                         .grouped_inputs = grouped_inputs};
  if (net.heads % net.key_heads != 0) config.refuse("linear_num_key_heads", "it must divide the value heads");
  if (net.key_dim > kernels::kWidestRecurrenceKey)
    config.refuse("linear_key_head_dim", fmt::format("the limit is {}", kernels::kWidestRecurrenceKey));
  if (config.text("output_gate_type", "silu") != "silu") config.require("output_gate_type", "swish");
  return net;
}

ModelSpec read_hybrid(const HfConfig& config, LlamaDefaults defaults, bool grouped_inputs,
                      const std::function<void(LlamaLayer&)>& adjust) {
  defaults.head_dim = 256;
  defaults.gain_offset = 1;
  defaults.partial_rotation = true;
  defaults.rotary_share = 0.25;
  ModelSpec spec = llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.add_query_key_norms();
    layer.attention.output_gate = true;
    const Json type = config.of_layer("layer_types", layer.index, {"full_attention", "linear_attention"});
    if (type.is_null() ? (layer.index + 1) % config.size("full_attention_interval", 4) != 0
                       : type == "linear_attention")
      layer.mixer = read_delta_net(config, layer, grouped_inputs);
    adjust(layer);
  });
  spec.other_modules = {"mtp"};
  return spec;
}

RouterSpec& add_experts(const HfConfig& config, LlamaLayer& layer) {
  ExpertsSpec& experts = layer.read_experts(config);
  layer.add_shared_expert("shared_expert", config.size("shared_expert_intermediate_size"));
  layer.mlp.frame.output_gate = experts.module + ".shared_expert_gate";
  return experts.router;
}

ModelSpec read_dense(const HfConfig& config) {
  return read_hybrid(config, {.kv_heads = 4}, /*grouped_inputs=*/false, [](LlamaLayer& /*layer*/) {});
}

// It has no dense MLP, and so no width for one.
ModelSpec read_moe(const HfConfig& config) {
  return read_hybrid(config, {.width = 1, .kv_heads = 2}, /*grouped_inputs=*/false,
                     [&](LlamaLayer& layer) { add_experts(config, layer); });
}

ModelSpec read_next(const HfConfig& config) {
  return read_hybrid(config, {.width = 5632, .kv_heads = 2}, /*grouped_inputs=*/true, [&](LlamaLayer& layer) {
    if (layer.is_sparse(config) && config.integer("num_experts") != 0)
      add_experts(config, layer).renormalise = config.flag("norm_topk_prob", true);
  });
}

// transformers saves the text model by itself under the wrapper's names too.
std::vector<Renaming> text_renamings() {
  return {{"model.", "model.language_model."}, kWithoutHead};
}

}  // namespace

Family qwen3_5() {
  return {.type = "qwen3_5",
          .models = "Qwen3.5 and Qwen3.6, dense",
          .architecture = "Qwen3_5ForConditionalGeneration",
          .wrapper = Wrapper{.text_types = {"qwen3_5_text"}, .tied = false, .towers = {"model.visual"}}};
}

Family qwen3_5_moe() {
  return {.type = "qwen3_5_moe",
          .models = "Qwen3.5 and Qwen3.6 with experts",
          .architecture = "Qwen3_5MoeForConditionalGeneration",
          .wrapper = Wrapper{.text_types = {"qwen3_5_moe_text"}, .tied = false, .towers = {"model.visual"}}};
}

Family qwen3_5_text() {
  return {.type = "qwen3_5_text",
          .models = "The text model of `qwen3_5` by itself",
          .architecture = "Qwen3_5ForCausalLM",
          .read = read_dense,
          .renamings = text_renamings(),
          .positions = 32768};
}

Family qwen3_5_moe_text() {
  return {.type = "qwen3_5_moe_text",
          .models = "The text model of `qwen3_5_moe` by itself",
          .architecture = "Qwen3_5MoeForCausalLM",
          .read = read_moe,
          .renamings = text_renamings(),
          .positions = 32768};
}

Family qwen3_next() {
  return {.type = "qwen3_next",
          .models = "Qwen3-Next and Qwen3-Coder-Next",
          .architecture = "Qwen3NextForCausalLM",
          .read = read_next,
          .positions = 32768};
}

}  // namespace upcast::families
