#include "src/base/deciding_keys.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "src/formats/model_folder.h"

namespace upcast {
namespace {

// `keys` concern the tensors whose names contain one of `parts`.
struct Rule {
  std::vector<std::string_view> parts;
  std::vector<const char*> keys;
  bool even_if_absent = false;  // the first key's default may be the cause
};

std::string keys_of(const Json& config, const std::string& tensor, const std::vector<Rule>& rules) {
  std::vector<std::string> found;
  for (const auto& [parts, keys, even_if_absent] : rules) {
    if (std::ranges::none_of(parts, [&](std::string_view part) { return tensor.find(part) != tensor.npos; }))
      continue;
    for (const char* key : keys) {
      const Json value = setting_or_text_setting(config, key);
      if (config.contains(key) || !value.is_null()) {
        found.push_back(fmt::format("`{}` ({})", key, brief(value)));
      } else if (even_if_absent && key == keys.front()) {
        found.push_back(fmt::format("`{}` (not set)", key));
      }
    }
  }
  return fmt::to_string(fmt::join(found, ", "));
}

}  // namespace

std::string keys_deciding_presence(const Json& config, const std::string& tensor) {
  return keys_of(
      config, tensor,
      {{{"lm_head.weight"}, {"tie_word_embeddings"}, true},
       {{"q_proj.bias", "k_proj.bias", "v_proj.bias", ".o_proj.bias"}, {"attention_bias"}, true},
       {{"gate_proj.bias", "up_proj.bias", "down_proj.bias"}, {"mlp_bias"}, true},
       {{".bias"}, {"enable_bias"}},
       {{"DenseReluDense"}, {"feed_forward_proj", "is_gated_act"}},
       {{"layer_norm"},
        {"layer_norm_elementwise_affine", "do_layer_norm_before", "_remove_final_layer_norm"}},
       {{"project_"}, {"word_embed_proj_dim"}},
       {{".mlp.", "_moe."},
        {"num_local_experts", "num_experts", "n_routed_experts", "decoder_sparse_step", "mlp_only_layers",
         "first_k_dense_replace", "mlp_layer_types"}},
       {{".linear_attn.", ".conv.", ".mixer."},
        {"layer_types", "full_attn_idxs", "layers_block_type", "hybrid_override_pattern"}},
       {{".k_proj", ".v_proj"}, {"num_kv_shared_layers", "attention_k_eq_v"}},
       {{".q_proj", ".q_a_"}, {"q_lora_rank"}},
       {{"layers.", "h.", "block."}, {"num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers"}},
       {{""}, {"model_type"}, true}});
}

std::string keys_deciding_shape(const Json& config, const std::string& tensor) {
  return keys_of(
      config, tensor,
      {{{"embed_tokens", "wte", "shared", "lm_head", "project_"}, {"vocab_size", "word_embed_proj_dim"}},
       {{"embed_positions", "wpe"}, {"max_position_embeddings", "n_positions"}},
       {{"relative_attention_bias"}, {"relative_attention_num_buckets"}},
       {{"self_attn."}, {"head_dim", "num_attention_heads"}, true},
       {{"k_proj", "v_proj", "k_norm"}, {"num_key_value_heads"}, true},
       {{"self_attn."},
        {"global_head_dim", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim",
         "v_head_dim"}},
       {{".linear_attn."},
        {"linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim",
         "linear_conv_kernel_dim"}},
       {{".mixer."}, {"mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"}},
       {{"per_layer"}, {"hidden_size_per_layer_input", "vocab_size_per_layer_input"}},
       {{"Attention."}, {"d_kv", "num_heads"}},
       {{".mlp.", "_moe.", ".experts.", ".feed_forward.", ".fc", "DenseReluDense"},
        {"intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim", "d_ff", "num_local_experts",
         "num_experts", "n_routed_experts"}},
       {{""}, {"hidden_size", "n_embd", "d_model"}}});
}

}  // namespace upcast
