// Nemotron-H: each layer is one norm and one mixer, which is Mamba-2, attention without RoPE, an ungated MLP,
// or ungated experts.
#include <fmt/format.h>

#include <cmath>
#include <map>

#include "src/model/families/llama_like.h"
#include "src/model/layers/mamba.h"

namespace upcast::families {
namespace {

// A letter for each layer, as hybrid_override_pattern has them.
std::string read_pattern(const HfConfig& config) {
  constexpr size_t kMostLayers = 10000;
  const std::map<Json, char> letters = {{"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
                                        {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  const bool listed = config.has("layers_block_type");
  const char* key = listed ? "layers_block_type" : "hybrid_override_pattern";
  std::string pattern = listed ? "" : config.text(key);
  for (const Json& type : value_of(config.json(), "layers_block_type"))
    pattern += letters.contains(type) ? letters.at(type) : '?';
  if (pattern.empty() || pattern.size() > kMostLayers ||
      pattern.find_first_not_of("M*-E") != std::string::npos) {
    config.refuse(key, fmt::format("it must have 1 to {} layers, each {}", kMostLayers,
                                   listed ? "linear_attention, full_attention, mlp or moe" : "M, *, - or E"));
  }
  config.require("num_hidden_layers", pattern.size());
  return pattern;
}

StepLimits read_step_limits(const HfConfig& config) {
  const Json limits = value_of(config.json(), "time_step_limit");
  if (limits.is_null()) return {};
  const bool is_pair = limits.is_array() && limits.size() == 2 && limits[0].is_number();
  if (is_pair && value_of(limits[1], "__float__") == "Infinity") return {.least = limits[0].get<float>()};
  if (!is_pair || !limits[1].is_number() || limits[1] < limits[0])
    config.refuse("time_step_limit", "it must be the least step and the greatest");
  return {limits[0].get<float>(), limits[1].get<float>()};
}

MambaSpec read_mamba(const HfConfig& config, const std::string& module, float eps) {
  const MambaSpec mamba{.module = module,
                        .heads = config.size("mamba_num_heads", 128),
                        .head_dim = config.size("mamba_head_dim", 64),
                        .groups = config.size("n_groups", 8),
                        .state_dim = config.size("ssm_state_size", 128),
                        .taps = config.size("conv_kernel", 4),
                        .activation = config.activation("mamba_hidden_act", "silu"),
                        .bias = config.flag("use_bias", false),
                        .convolution_bias = config.flag("use_conv_bias", true),
                        .eps = eps,
                        .step_limits = read_step_limits(config)};
  if (mamba.heads % mamba.groups != 0) config.refuse("n_groups", "it must divide mamba_num_heads");
  return mamba;
}

AttentionLayerSpec read_attention(const HfConfig& config, const std::string& module) {
  config.require("attention_bias", false);
  AttentionLayerSpec attention = llama_attention(config, {.kv_heads = 8, .head_dim = 128}, module);
  attention.rope.reset();
  return attention;
}

FeedForwardSpec read_mlp(const HfConfig& config, const std::string& module, const char* width_key) {
  return {.inputs = {module + ".up_proj"},
          .output = module + ".down_proj",
          .width = config.size(width_key),
          .activation = config.activation("mlp_hidden_act", "relu2"),
          .bias = config.flag("mlp_bias", false)};
}

std::vector<BranchSpec> read_mixture(const HfConfig& config, const std::string& module) {
  const FeedForwardSpec shared =
      read_mlp(config, module + ".shared_experts", "moe_shared_expert_intermediate_size");
  ExpertsSpec experts = read_experts(config, module, {.count = "n_routed_experts"}, shared.activation);
  read_grouped_routing(config, {}, experts);
  experts.gated = false;
  experts.latent = config.has("moe_latent_size") ? config.size("moe_latent_size") : 0;
  experts.latent_bias = shared.bias;
  return {experts, shared};
}

ModelSpec read(const HfConfig& config) {
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size");
  spec.hidden = config.size("hidden_size");
  const NormSpec norm{.eps = static_cast<float>(config.number("layer_norm_epsilon", 1e-5))};
  spec.table = spec.decoder.embedding = config.module("embeddings");
  spec.tied = config.flag("tie_word_embeddings", false);
  spec.decoder.final_norm = norm.named(config.module("norm_f"));
  spec.other_modules = {"mtp"};
  for (const char kind : read_pattern(config)) {
    const std::string name = config.module(fmt::format("layers.{}", spec.decoder.blocks.size()));
    const std::string mixer = name + ".mixer";
    SublayerSpec layer{.before = norm.named(name + ".norm")};
    if (kind == 'M') layer.branches = {read_mamba(config, mixer, norm.eps)};
    if (kind == '*') layer.branches = {read_attention(config, mixer)};
    if (kind == '-') layer.branches = {read_mlp(config, mixer, "intermediate_size")};
    if (kind == 'E') layer.branches = read_mixture(config, mixer);
    spec.decoder.blocks.push_back({name, {layer}});
  }
  return spec;
}

}  // namespace

Family nemotron_h() {
  return {.type = "nemotron_h",
          .models = "Nemotron-H, Nemotron Nano 2 and Nemotron 3",
          .architecture = "NemotronHForCausalLM",
          .read = read,
          .renamings = {{"model.", "backbone."}},
          .positions = 4096,
          .synonyms = {{"layers_block_type", "layer_types"},
                       {"head_dim", "attention_head_dim"},
                       {"n_groups", "mamba_n_groups", true},
                       {"conv_kernel", "mamba_d_conv", true},
                       {"time_step_limit", "mamba_dt_limit", true},
                       {"use_conv_bias", "mamba_conv_bias", true}}};
}

}  // namespace upcast::families
