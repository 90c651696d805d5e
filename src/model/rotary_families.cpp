// The families that descend from Llama: rotary positions, RMSNorm, and gated feed-forward layers or experts.
// Where a setting is absent, the default is that of the family's class in transformers.
#include <fmt/format.h>

#include <cmath>
#include <functional>

#include "src/model/families.h"
#include "src/model/rope_spec.h"

namespace upcast::families {
namespace {

// Sizes that every published config states have no default here.
struct Defaults {
  std::optional<int64_t> kv_heads;  // unset: as many as query heads
  std::optional<int64_t> head_dim;  // unset: hidden / heads
  double eps = 1e-6;
  double theta = 1e4;
  bool tied = false;
  std::optional<int64_t> padding_row;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  bool partial_rotation = false;
};

AttentionLayerSpec& attention_of(BlockSpec& block) {
  return std::get<AttentionLayerSpec>(block.sublayers.front().branch);
}

int64_t turning_channels(const Settings& settings, const Json& rope, int64_t head_dim, bool partial) {
  const Settings parameters(rope);
  const double share = parameters.number("partial_rotary_factor", 1);
  if (share == 1) return partial ? std::min(head_dim, settings.size("rotary_dim", head_dim)) : head_dim;
  if (!partial || share > 1) parameters.refuse("partial_rotary_factor", "this family turns whole heads");
  return static_cast<int64_t>(static_cast<double>(head_dim) * share);
}

// Everything but RoPE.
ModelSpec decoder_without_rope(const Settings& settings, const Defaults& defaults) {
  ModelSpec spec;
  spec.vocabulary = settings.size("vocab_size");
  spec.hidden = settings.size("hidden_size");
  spec.heads = settings.size("num_attention_heads");
  const bool kv_heads_stated = settings.json().contains("num_key_value_heads");
  spec.kv_heads = settings.size("num_key_value_heads",
                                kv_heads_stated ? spec.heads : defaults.kv_heads.value_or(spec.heads));
  if (spec.heads % spec.kv_heads != 0)
    settings.refuse("num_key_value_heads", "it must divide the query heads");
  spec.head_dim = settings.size("head_dim", defaults.head_dim.value_or(spec.hidden / spec.heads));
  spec.activation = settings.activation(defaults.activation_key, defaults.activation);
  spec.norm.eps = static_cast<float>(settings.number("rms_norm_eps", defaults.eps));
  spec.table = spec.decoder.embedding = "model.embed_tokens";
  spec.tied = settings.flag("tie_word_embeddings", defaults.tied);
  spec.padding_row = padding_row(settings, defaults.padding_row);
  spec.decoder.final_norm = "model.norm";

  const int64_t layers = layer_count(settings, "num_hidden_layers", 0);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    const AttentionLayerSpec attention{
        .inputs = {name + ".self_attn.q_proj", name + ".self_attn.k_proj", name + ".self_attn.v_proj"},
        .output = name + ".self_attn.o_proj",
        .rope = 0,
        .scale = static_cast<float>(1 / std::sqrt(spec.head_dim))};
    const FeedForwardSpec feed_forward{.inputs = {name + ".mlp.gate_proj", name + ".mlp.up_proj"},
                                       .output = name + ".mlp.down_proj",
                                       .width = settings.size("intermediate_size")};
    spec.decoder.blocks.push_back({name,
                                   {{.branch = attention, .before = name + ".input_layernorm"},
                                    {.branch = feed_forward, .before = name + ".post_attention_layernorm"}}});
  }
  return spec;
}

ModelSpec decoder(const Settings& settings, const Defaults& defaults) {
  ModelSpec spec = decoder_without_rope(settings, defaults);
  const Json rope = rope_parameters(settings, defaults.theta);
  if (rope.contains("full_attention")) settings.refuse("rope_parameters", "this family has one RoPE");
  spec.ropes = {
      make_rope(settings, rope, turning_channels(settings, rope, spec.head_dim, defaults.partial_rotation))};
  return spec;
}

void read_attention_bias(const Settings& settings, ModelSpec& spec) {
  for (BlockSpec& block : spec.decoder.blocks) {
    attention_of(block).input_bias = attention_of(block).output_bias = settings.flag("attention_bias", false);
  }
}

void add_query_key_norms(ModelSpec& spec, bool span_heads = false) {
  for (BlockSpec& block : spec.decoder.blocks) {
    attention_of(block).query_norm = block.name + ".self_attn.q_norm";
    attention_of(block).key_norm = block.name + ".self_attn.k_norm";
    attention_of(block).norms_span_heads = span_heads;
  }
}

int64_t sliding_window(const Settings& settings, double if_absent) {
  const auto window = static_cast<int64_t>(settings.nullable("sliding_window", if_absent));
  if (window < 0) settings.refuse("sliding_window", "it must be positive or null");
  return window;
}

// `layer_types` says which layers slide; without it, `implied` does.
void read_windows(const Settings& settings, ModelSpec& spec, int64_t window,
                  const std::function<bool(int64_t layer)>& implied) {
  const Json types = settings.json().value("layer_types", Json());
  if (!types.is_null() && (!types.is_array() || types.size() != spec.decoder.blocks.size())) {
    settings.refuse("layer_types", "it must have one entry per layer");
  }
  for (size_t layer = 0; layer < spec.decoder.blocks.size(); ++layer) {
    const bool slides = types.is_null() ? implied(layer) : types[layer] == "sliding_attention";
    if (!types.is_null() && !slides && types[layer] != "full_attention") {
      settings.refuse("layer_types", "the supported types are full_attention and sliding_attention");
    }
    attention_of(spec.decoder.blocks[layer]).window = slides ? window : 0;
  }
}

int64_t qwen_window(const Settings& settings) {
  return settings.flag("use_sliding_window", false) ? sliding_window(settings, 4096) : 0;
}

void read_qwen_windows(const Settings& settings, ModelSpec& spec) {
  const int64_t first = settings.integer("max_window_layers", 28);
  read_windows(settings, spec, qwen_window(settings), [&](int64_t layer) { return layer >= first; });
}

bool always(int64_t /*layer*/) {
  return true;
}

Defaults gemma_defaults(const char* activation_key, int64_t kv_heads) {
  return {.kv_heads = kv_heads,
          .head_dim = 256,
          .tied = true,
          .padding_row = 0,
          .activation_key = activation_key,
          .activation = "gelu_pytorch_tanh"};
}

void make_gemma(const Settings& settings, ModelSpec& spec) {
  spec.norm.gain_offset = 1;
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden));
  read_attention_bias(settings, spec);
}

// From Gemma 2 on, each branch has a norm on either side.
void make_later_gemma(const Settings& settings, ModelSpec& spec) {
  make_gemma(settings, spec);
  for (BlockSpec& block : spec.decoder.blocks) {
    attention_of(block).scale =
        static_cast<float>(1 / std::sqrt(settings.number("query_pre_attn_scalar", 256)));
    block.sublayers[0].after_branch = block.name + ".post_attention_layernorm";
    block.sublayers[1].before = block.name + ".pre_feedforward_layernorm";
    block.sublayers[1].after_branch = block.name + ".post_feedforward_layernorm";
  }
}

// transformers takes either spelling of the count.
ExpertsSpec experts_of(const Settings& settings, const BlockSpec& block, const char* width_key) {
  constexpr int64_t kMostExperts = 1 << 14;
  const char* count_key = settings.has("num_local_experts") ? "num_local_experts" : "num_experts";
  ExpertsSpec experts{.module = block.name + ".mlp",
                      .file_module = block.name + ".block_sparse_moe",
                      .file_gate = "w1",
                      .file_up = "w3",
                      .file_down = "w2",
                      .count = settings.size(count_key),
                      .chosen = settings.size("num_experts_per_tok"),
                      .width = settings.size(width_key)};
  if (experts.count > kMostExperts) settings.refuse(count_key, fmt::format("the limit is {}", kMostExperts));
  if (experts.chosen > experts.count) settings.refuse("num_experts_per_tok", "there are fewer experts");
  return experts;
}

}  // namespace

ModelSpec llama(const Settings& settings) {
  ModelSpec spec = decoder(settings, {});
  read_attention_bias(settings, spec);
  for (BlockSpec& block : spec.decoder.blocks) {
    std::get<FeedForwardSpec>(block.sublayers[1].branch).bias = settings.flag("mlp_bias", false);
  }
  return spec;
}

ModelSpec mistral(const Settings& settings) {
  ModelSpec spec = decoder(settings, {.kv_heads = 8});
  read_windows(settings, spec, sliding_window(settings, 4096), always);
  return spec;
}

ModelSpec qwen2(const Settings& settings) {
  ModelSpec spec = decoder(settings, {.kv_heads = 32});
  for (BlockSpec& block : spec.decoder.blocks) attention_of(block).input_bias = true;
  read_qwen_windows(settings, spec);
  return spec;
}

ModelSpec qwen3(const Settings& settings) {
  ModelSpec spec = decoder(settings, {.kv_heads = 32, .head_dim = 128});
  read_attention_bias(settings, spec);
  add_query_key_norms(spec);
  read_qwen_windows(settings, spec);
  return spec;
}

ModelSpec gemma(const Settings& settings) {
  ModelSpec spec = decoder(settings, gemma_defaults("hidden_act", 16));
  make_gemma(settings, spec);
  return spec;
}

ModelSpec gemma2(const Settings& settings) {
  ModelSpec spec = decoder(settings, gemma_defaults("hidden_activation", 4));
  make_later_gemma(settings, spec);
  spec.logit_softcap = static_cast<float>(settings.nullable("final_logit_softcapping", 30));
  for (BlockSpec& block : spec.decoder.blocks) {
    attention_of(block).softcap = static_cast<float>(settings.nullable("attn_logit_softcapping", 50));
  }
  read_windows(settings, spec, sliding_window(settings, 4096), [](int64_t layer) { return layer % 2 == 0; });
  return spec;
}

ModelSpec gemma3(const Settings& settings) {
  ModelSpec spec = decoder_without_rope(settings, gemma_defaults("hidden_activation", 4));
  make_later_gemma(settings, spec);
  add_query_key_norms(spec);
  spec.logit_softcap = static_cast<float>(settings.nullable("final_logit_softcapping", 0));
  // Gemma 3 has no attention soft-cap: transformers ignores that setting, so the model is served without it.

  if (sliding_window(settings, 4096) == 0) settings.refuse("sliding_window", "Gemma 3 needs a window");
  const int64_t period = settings.size("sliding_window_pattern", 6);
  read_windows(settings, spec, sliding_window(settings, 4096),
               [&](int64_t layer) { return (layer + 1) % period != 0; });

  // Full and sliding layers each have their own RoPE, and rope_scaling is the full ones'.
  const auto rope_of = [&](const char* layer_type, const char* theta_key, double theta, bool scaled) {
    Json rope = Json::object();
    const auto take = [&](const Json& more) {
      if (more.is_object()) rope.update(more);
    };
    if (settings.has("rope_parameters") && settings.json()["rope_parameters"].contains(layer_type)) {
      take(settings.json()["rope_parameters"][layer_type]);
    }
    if (scaled && settings.has("rope_scaling")) take(settings.json()["rope_scaling"]);
    rope.emplace("rope_theta", settings.number(theta_key, theta));
    return make_rope(settings, rope, turning_channels(settings, rope, spec.head_dim, false));
  };
  spec.ropes = {rope_of("full_attention", "rope_theta", 1e6, true),
                rope_of("sliding_attention", "rope_local_base_freq", 1e4, false)};
  for (BlockSpec& block : spec.decoder.blocks) attention_of(block).rope = attention_of(block).window ? 1 : 0;
  return spec;
}

ModelSpec mixtral(const Settings& settings) {
  ModelSpec spec = decoder(settings, {.kv_heads = 8, .eps = 1e-5, .theta = 1e6});
  read_windows(settings, spec, sliding_window(settings, 0), always);
  for (BlockSpec& block : spec.decoder.blocks) {
    block.sublayers[1].branch = experts_of(settings, block, "intermediate_size");
  }
  return spec;
}

ModelSpec qwen3_moe(const Settings& settings) {
  ModelSpec spec = decoder(settings, {.kv_heads = 4});
  read_attention_bias(settings, spec);
  add_query_key_norms(spec);
  read_windows(settings, spec, qwen_window(settings), always);
  const Json dense = settings.json().value("mlp_only_layers", Json());
  const size_t period = settings.size("decoder_sparse_step", 1);
  for (size_t layer = 0; layer < spec.decoder.blocks.size(); ++layer) {
    if ((layer + 1) % period != 0 || std::find(dense.begin(), dense.end(), layer) != dense.end()) continue;
    BlockSpec& block = spec.decoder.blocks[layer];
    ExpertsSpec experts = experts_of(settings, block, "moe_intermediate_size");
    experts.file_module = experts.module;
    experts.file_gate = "gate_proj";
    experts.file_up = "up_proj";
    experts.file_down = "down_proj";
    experts.renormalise = settings.flag("norm_topk_prob", false);
    block.sublayers[1].branch = experts;
  }
  return spec;
}

ModelSpec minimax_m2(const Settings& settings) {
  ModelSpec spec =
      decoder(settings, {.kv_heads = 8, .head_dim = 128, .theta = 5e6, .partial_rotation = true});
  if (settings.text("scoring_func", "sigmoid") != "sigmoid")
    settings.refuse("scoring_func", "it must be sigmoid");
  if (settings.integer("shared_intermediate_size", 0) != 0) {
    settings.refuse("shared_intermediate_size", "there is no shared expert");
  }
  add_query_key_norms(spec, /*span_heads=*/true);
  for (BlockSpec& block : spec.decoder.blocks) {
    ExpertsSpec experts = experts_of(settings, block, "intermediate_size");
    experts.sigmoid = true;
    block.sublayers[1].branch = experts;
  }
  return spec;
}

}  // namespace upcast::families
