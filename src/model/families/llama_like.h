// What the families that descend from Llama share: its names, RoPE, RMSNorm, and blocks of attention and a
// gated MLP. A family says how its defaults and its layers differ.
#pragma once

#include <functional>

#include "src/model/families/family.h"
#include "src/model/families/routing.h"
#include "src/model/layers/attention.h"
#include "src/model/layers/feed_forward.h"

namespace upcast::families {

// For settings that config.json leaves out. Sizes that every published config states have no default.
struct LlamaDefaults {
  std::optional<int64_t> vocabulary;
  std::optional<int64_t> heads;
  std::optional<int64_t> width;     // of the MLP
  std::optional<int64_t> kv_heads;  // unset: as many as query heads
  std::optional<int64_t> head_dim;  // unset: hidden / heads
  const char* eps_key = "rms_norm_eps";
  double eps = 1e-6;
  double theta = 1e4;
  bool tied = false;
  std::optional<int64_t> padding_row;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  float gain_offset = 0;
  bool partial_rotation = false;  // whether RoPE may cover only part of a head
  double rotary_share = 1;
  bool own_ropes = false;  // the family fills ModelSpec::ropes itself
};

// One block. It starts as Llama's: no biases, and a norm before each branch.
struct LlamaLayer {
  int64_t index = 0;
  std::string name;  // such as model.layers.0
  NormSpec any_norm;

  AttentionLayerSpec attention;
  std::optional<BranchSpec> mixer;  // in attention's place
  std::optional<NormSpec> before_attention;
  std::optional<NormSpec> after_attention;  // before the residual addition, like after_mlp

  FeedForwardSpec mlp;
  std::optional<ExpertsSpec> experts;  // in the MLP's place
  bool mlp_beside_experts = false;
  std::optional<NormSpec> before_mlp;
  std::optional<NormSpec> after_mlp;

  float residual_scale = 1;
  std::vector<SublayerSpec> more;  // after the MLP
  std::string output_scale;        // as in BlockSpec

  // The model's kind of norm, in a module of this layer.
  NormSpec norm(const std::string& module) const { return any_norm.named(name + "." + module); }

  void read_attention_bias(const HfConfig& config);
  // self_attn.q_norm and k_norm, on each head or on all the heads together.
  void add_query_key_norms(bool span_heads = false);
  // post_attention_layernorm and post_feedforward_layernorm, each before its residual addition.
  void add_norms_after_branches(bool keep_those_before);
  // `layer_types` says whether this layer has the sliding window; without that key, `implied` does.
  void read_window(const HfConfig& config, int64_t window, bool implied = true);
  // Sets `experts`, in the module `mlp`.
  ExpertsSpec& read_experts(const HfConfig& config, const ExpertKeys& keys = {});
  // The same under Mixtral's names.
  ExpertsSpec& read_block_sparse_experts(const HfConfig& config);
  // Makes the MLP an expert that every token uses, in a module within the experts' own.
  void add_shared_expert(const std::string& module, int64_t width);
  // By Qwen's decoder_sparse_step and mlp_only_layers.
  bool is_sparse(const HfConfig& config) const;
};

// With the first of ModelSpec::ropes, and without biases.
AttentionLayerSpec llama_attention(const HfConfig& config, const LlamaDefaults& defaults,
                                   const std::string& module);

// `adjust` is called for each layer in turn.
ModelSpec llama_like(const HfConfig& config, const LlamaDefaults& defaults,
                     const std::function<void(LlamaLayer& layer)>& adjust);

// 0 for none.
int64_t sliding_window(const HfConfig& config, double if_absent);

}  // namespace upcast::families
