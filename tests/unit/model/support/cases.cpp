// Every kind of layer and every type of adapter. Each pair of them gets the checks of layer_checks.h.
#include "src/model/layers/attention.h"
#include "src/model/layers/delta_net.h"
#include "src/model/layers/experts.h"
#include "src/model/layers/feed_forward.h"
#include "src/model/layers/gated_convolution.h"
#include "src/model/layers/latent_attention.h"
#include "src/model/layers/mamba.h"
#include "tests/unit/model/support/layer_checks.h"

namespace upcast::testing {
namespace {

using kernels::Activation;

NormSpec norm(const char* name, bool centered = false, float gain_offset = 0) {
  return {
      .module = std::string("block.") + name, .eps = 1e-3F, .centered = centered, .gain_offset = gain_offset};
}

// `change` may alter a plain grouped-query attention with RoPE.
AttentionLayerSpec attention(const std::function<void(AttentionLayerSpec&)>& change = {}) {
  AttentionLayerSpec spec{.inputs = {"block.attn.q", "block.attn.k", "block.attn.v"},
                          .output = "block.attn.o",
                          .heads = kHeads,
                          .kv_heads = 2,
                          .head_dim = kHeadDim,
                          .rope = 0,
                          .scale = 0.1F};
  if (change) change(spec);
  return spec;
}

FeedForwardSpec gated_mlp(Activation activation = Activation::silu) {
  return {.inputs = {"block.mlp.gate", "block.mlp.up"},
          .output = "block.mlp.down",
          .width = 48,
          .activation = activation};
}

FeedForwardSpec plain_mlp(Activation activation) {
  return {.inputs = {"block.mlp.up"},
          .output = "block.mlp.down",
          .width = 48,
          .activation = activation,
          .bias = true};
}

ExpertsSpec experts(const RouterSpec& router, const std::function<void(ExpertsSpec&)>& change = {}) {
  ExpertsSpec spec{
      .module = "block.moe", .file_module = "block.moe", .count = 6, .width = 16, .router = router};
  if (change) change(spec);
  return spec;
}

DeltaNetSpec delta_net(bool grouped_inputs) {
  return {.module = "block.net",
          .key_heads = 2,
          .heads = 4,
          .key_dim = 8,
          .value_dim = 16,
          .taps = 4,
          .eps = 1e-3F,
          .grouped_inputs = grouped_inputs};
}

LatentAttentionSpec latent_attention(int64_t query_latent, int64_t value_dim, bool interleaved) {
  return {.module = "block.attn",
          .heads = kHeads,
          .query_latent = query_latent,
          .key_latent = 16,
          .plain_dim = 8,
          .rope_dim = kHeadDim,
          .value_dim = value_dim,
          .interleaved = interleaved,
          .scale = 0.2F,
          .bias = query_latent > 0};
}

// Gemma 4's: the second layer takes the first one's keys and values, which come from one projection.
std::vector<SublayerSpec> sharing_keys() {
  const AttentionLayerSpec giver = attention([](AttentionLayerSpec& spec) {
    spec.inputs.pop_back();
    spec.query_norm = norm("attn.q_norm");
    spec.key_norm = norm("attn.k_norm");
    spec.value_norm = {.module = "block.attn.v_norm", .eps = 1e-3F, .affine = false};
    spec.gives_keys = "keys";
  });
  const AttentionLayerSpec taker = attention([](AttentionLayerSpec& spec) {
    spec.inputs = {"block.later.q"};
    spec.output = "block.later.o";
    spec.takes_keys = "keys";
  });
  return {{.branches = {giver}, .before = norm("norm_1")}, {.branches = {taker}, .before = norm("norm_2")}};
}

// Gemma 4's again: one normalisation, with a gain for each reader.
SublayerSpec framed_branches() {
  FeedForwardSpec mlp = gated_mlp();
  mlp.frame = {.input_gain = "block.mlp_norm", .output_norm = norm("norm_1")};
  const RouterSpec router{.module = "router.proj",
                          .chosen = 2,
                          .expert_scales = "router.scales",
                          .is_linear = true,
                          .input_gain = "router.scale"};
  const ExpertsSpec framed = experts(router, [](ExpertsSpec& spec) {
    spec.input_gain = "block.moe_norm";
    spec.output_norm = norm("norm_2");
  });
  return {.branches = {framed, mlp},
          .before = NormSpec{.module = "block.norm", .eps = 1e-3F, .affine = false}};
}

LayerCase pre_norm(std::string name, const BranchSpec& branch) {
  return {std::move(name), {{.branches = {branch}, .before = norm("norm")}}};
}

}  // namespace

std::vector<LayerCase> layer_cases() {
  const auto with_norms = [](AttentionLayerSpec& spec) {
    spec.query_norm = norm("attn.q_norm", false, 1);
    spec.key_norm = norm("attn.k_norm", false, 1);
  };
  const AttentionLayerSpec fused_qkv = attention([](AttentionLayerSpec& spec) {
    spec.inputs = {"block.attn.qkv"};
    spec.input_bias = spec.output_bias = true;
    spec.rope.reset();
  });
  FeedForwardSpec shared_expert = gated_mlp();
  shared_expert.frame.output_gate = "block.mlp_gate";
  return {
      pre_norm("attention", attention()),
      pre_norm("sinks", attention([](AttentionLayerSpec& spec) { spec.sinks = "block.attn.sinks"; })),
      pre_norm("output_gate", attention([&](AttentionLayerSpec& spec) {
                 with_norms(spec);
                 spec.output_gate = true;
               })),
      {"shared_keys_that_are_values_too", sharing_keys()},
      pre_norm("latent_attention", latent_attention(24, 16, /*interleaved=*/true)),
      pre_norm("latent_attention_with_wide_values", latent_attention(0, 32, /*interleaved=*/false)),
      pre_norm("delta_net", delta_net(/*grouped_inputs=*/false)),
      pre_norm("delta_net_with_grouped_inputs", delta_net(/*grouped_inputs=*/true)),
      pre_norm("mamba", MambaSpec{.module = "block.mixer",
                                  .heads = 8,
                                  .head_dim = 8,
                                  .groups = 2,
                                  .state_dim = 16,
                                  .taps = 3,
                                  .bias = true,
                                  .convolution_bias = true,
                                  .eps = 1e-3F,
                                  .step_limits = {0.3F, 1.5F}}),
      pre_norm("mamba_with_a_wide_state", MambaSpec{.module = "block.mixer",
                                                    .heads = 8,
                                                    .head_dim = 4,
                                                    .groups = 2,
                                                    .state_dim = 144,
                                                    .taps = 2,
                                                    .eps = 1e-3F}),
      pre_norm("gated_convolution", GatedConvolutionSpec{"block.conv", 3, /*bias=*/true}),
      pre_norm("fused_gate",
               FeedForwardSpec{
                   .inputs = {"block.mlp.up"}, .output = "block.mlp.down", .width = 48, .fused_gate = true}),
      pre_norm("transposed_experts_with_biases", experts({.chosen = 2, .bias = true},
                                                         [](ExpertsSpec& spec) {
                                                           spec.activation = Activation::clamped_swiglu;
                                                           spec.transposed = spec.bias = true;
                                                         })),
      pre_norm("grouped_latent_experts",
               experts({.chosen = 2, .sigmoid = true, .groups = 3, .kept_groups = 2, .scale = 2.5F},
                       [](ExpertsSpec& spec) {
                         spec.activation = Activation::relu_squared;
                         spec.gated = false;
                         spec.latent = 24;
                         spec.latent_bias = true;
                       })),
      pre_norm("gated_shared_expert", shared_expert),
      {"framed_branches_and_a_scale", {framed_branches()}, false, "block.scale"},
      pre_norm("window_and_softcap", attention([](AttentionLayerSpec& spec) {
                 spec.window = 4;
                 spec.softcap = 2;
               })),
      pre_norm("norm_on_each_head", attention(with_norms)),
      pre_norm("norm_over_all_heads", attention([&](AttentionLayerSpec& spec) {
                 with_norms(spec);
                 spec.norms_span_heads = true;
               })),
      pre_norm("layer_norm_on_each_head", attention([](AttentionLayerSpec& spec) {
                 spec.query_norm = norm("attn.q_norm", true);
                 spec.key_norm = norm("attn.k_norm", true);
               })),
      pre_norm("position_bias", attention([](AttentionLayerSpec& spec) {
                 spec.rope.reset();
                 spec.causal = false;
                 spec.position_bias = true;
               })),
      pre_norm("cross_attention", attention([](AttentionLayerSpec& spec) {
                 spec.rope.reset();
                 spec.causal = false;
                 spec.cross = true;
               })),
      pre_norm("gated_mlp", gated_mlp()),
      pre_norm("plain_mlp", plain_mlp(Activation::gelu)),
      pre_norm("softmax_experts", experts({.chosen = 2, .renormalise = false})),
      pre_norm("sigmoid_experts", experts({.chosen = 3, .sigmoid = true, .choice_bias = "choice_bias"})),
      {"conv1d_with_layer_norm",
       {{.branches = {fused_qkv}, .before = norm("ln_1", true)},
        {.branches = {plain_mlp(Activation::gelu_tanh)}, .before = norm("ln_2", true)}},
       /*transposed_projections=*/true},
      {"norms_after_the_sums",
       {{.branches = {fused_qkv}, .after_sum = norm("ln_1", true)},
        {.branches = {plain_mlp(Activation::relu)}, .after_sum = norm("ln_2", true)}}},
      {"norms_around_the_branches",
       {{.branches = {attention()}, .before = norm("norm_1"), .after_branch = norm("norm_2")},
        {.branches = {gated_mlp(Activation::gelu_tanh)}, .after_branch = norm("norm_3")}}},
      {"parallel_branches_and_residual_scales",
       {{.branches = {attention()}, .before = norm("norm_1"), .residual_scale = 0.5F},
        {.branches = {experts({.chosen = 2}), gated_mlp()},
         .before = norm("norm_2"),
         .residual_scale = 0.25F}}},
  };
}

std::vector<AdapterCase> adapter_cases(const LayerCase& layer) {
  const std::vector<std::string> of_experts = {"gate_up_proj", "up_proj", "down_proj"};
  const ModuleSelector every_module{.regex = "(?!.*mixer.out_proj).*"};  // routers too
  std::vector<AdapterCase> cases = {
      {"none", no_adapter()},
      {"lora", {.lora_alpha = 8, .target_parameters = of_experts}},
      {"lora_on_some", {.r = 3, .target_modules = {.names = {"v", "qkv", "up", "gate"}}, .lora_alpha = 3}},
      {"lora_with_dropout_and_biases",
       {.r = 4,
        .target_modules = every_module,
        .bias = TrainedBias::all,
        .lora_alpha = 4,
        .lora_dropout = 0.3,
        .lora_bias = true}},
      {"dora", {.r = 4, .target_modules = every_module, .lora_alpha = 4, .use_dora = true}},
      {"dora_with_dropout", {.r = 4, .lora_alpha = 4, .lora_dropout = 0.3, .use_dora = true}},
      {"whole_modules", {.target_modules = {}, .modules_to_save = {"block"}}},
  };
  if (layer.transposed_projections) return cases;  // PEFT has no other type for a Conv1D
  cases.insert(
      cases.end(),
      {{"loha", {.type = AdapterType::loha, .r = 4}},
       {"lokr", {.type = AdapterType::lokr, .r = 2, .alpha = 2, .decompose_both = true}},
       {"oft", {.type = AdapterType::oft, .oft_block_size = 8}},
       {"exact_shared_oft",
        {.type = AdapterType::oft, .oft_block_size = 8, .block_share = true, .use_cayley_neumann = false}}});
  return cases;
}

}  // namespace upcast::testing
