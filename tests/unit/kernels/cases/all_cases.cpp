#include "tests/unit/kernels/cases/all_cases.h"

#include "kernels/checks/generation_cases.h"
#include "kernels/checks/quantise_cases.h"

namespace upcast::kernels::checks {
namespace {

constexpr auto kBf16 = at::kBFloat16;
constexpr auto kE4m3 = at::kFloat8_e4m3fn;
constexpr auto kE5m2 = at::kFloat8_e5m2;
constexpr std::array kActivationDtypes{at::kFloat, kBf16};
constexpr std::array kUnusual{Values::extreme, Values::non_finite};

constexpr Storage kBlockFp8{
    .encoding = Encoding::scaled, .dtype = kE4m3, .block_rows = 128, .block_cols = 128};
constexpr Storage kNestedNf4{.encoding = Encoding::nf4, .block_cols = 64, .nested = true};

const std::vector<Storage> kStorages{
    {.dtype = at::kFloat},
    {.dtype = kBf16},
    {.dtype = at::kHalf},
    {.dtype = kE4m3},
    {.dtype = kE5m2},
    kBlockFp8,
    {.encoding = Encoding::scaled, .dtype = kE5m2, .block_rows = 7, .block_cols = 13},
    {.encoding = Encoding::scaled, .dtype = kE4m3, .block_rows = 1, .block_cols = 4096},
    {.encoding = Encoding::nf4, .block_cols = 32},
    kNestedNf4};

Storage transposed(Storage storage) {
  storage.transposed = true;
  return storage;
}

void add_quantising(std::vector<Case>& cases) {
  std::ranges::move(quantise_cases({Pattern::ordinary, Pattern::ties, Pattern::extreme, Pattern::non_finite,
                                    Pattern::order_matters}),
                    std::back_inserter(cases));
  for (const Storage& storage : kStorages) {
    if (storage.encoding == Encoding::plain) continue;
    for (const auto& [rows, cols] : {std::pair{1, 1}, {3, 21}, {256, 264}}) {
      cases.push_back(quantise_case({.storage = storage, .from = at::kHalf, .rows = rows, .cols = cols}));
    }
  }
  // All of it is a short block.
  cases.push_back(quantise_case({.storage = {.encoding = Encoding::nf4, .block_cols = 256},
                                 .from = at::kFloat,
                                 .rows = 5,
                                 .cols = 51,
                                 .pattern = Pattern::ties}));
}

void add_widening(std::vector<Case>& cases) {
  for (const Storage& storage : kStorages) {
    for (const at::ScalarType out : {at::kFloat, kBf16, at::kHalf}) {
      cases.push_back(widen_case({.storage = storage, .rows = 130, .cols = 192, .out = out}));
      cases.push_back(
          widen_case({.storage = storage, .rows = 9, .cols = 131, .out = out, .values = Values::non_finite}));
    }
    cases.push_back(widen_case({.storage = storage, .rows = 1, .cols = 1}));
    cases.push_back(widen_add_round_case({.storage = storage, .rows = 9, .cols = 131, .out = kBf16}));
  }
  for (const at::ScalarType out : {at::kFloat, kBf16, at::kHalf, kE4m3, kE5m2}) {
    for (const bool stochastic : {false, true}) {
      cases.push_back(widen_add_round_case({.storage = kNestedNf4, .out = out, .stochastic = stochastic}));
      for (const bool delta : {false, true}) {
        cases.push_back(widen_add_round_case({.storage = {.dtype = at::kFloat},
                                              .rows = 11,
                                              .cols = 75,
                                              .out = out,
                                              .values = Values::non_finite,
                                              .delta = delta,
                                              .stochastic = stochastic}));
      }
    }
  }
}

void add_frozen_products(std::vector<Case>& cases, Compute compute, Direction direction) {
  const auto add = [&](ProductSetup setup) {
    setup.compute = compute;
    setup.direction = direction;
    if (compute == Compute::fp8 && !setup.counts.empty()) return;
    cases.push_back(product_case(setup));
    setup.extra = setup.counts.empty() && (setup.in == 37 || setup.tokens < 2 || compute == Compute::bf16) &&
                  setup.in < 1000;
    if (setup.extra) cases.push_back(product_case(setup));
    setup.by_rows = setup.extra && setup.in == 37 && setup.tokens > 1;
    if (setup.by_rows) cases.push_back(product_case(setup));
  };
  for (const Storage& storage : kStorages) {
    add({.storages = {storage}, .in = 192, .outs = {144}});
    add({.storages = {storage, transposed(storage)},
         .tokens = 7,
         .in = 37,
         .outs = {19, 45, 3},
         .padding = 3});
  }
  add({.storages = {transposed({})}});
  add({.storages = {kNestedNf4, {}, kBlockFp8}, .tokens = 150, .in = 1088, .outs = {576, 272, 272}});
  add({.tokens = 1100, .in = 48, .outs = {80}});
  add({.tokens = 1, .in = 1, .outs = {1}});
  add({.tokens = 0});
  for (const Values values : kUnusual) add({.values = values});
  add({.counts = {7, 0, 33, 1}});
  add({.storages = {kBlockFp8, kNestedNf4},
       .in = 37,
       .outs = {19, 19},
       .counts = {0, 5, 2, 0},
       .padding = 1});
  add({.counts = {0, 0}});
  for (const Values values : kUnusual)
    add({.storages = {kBlockFp8}, .in = 300, .outs = {128, 130}, .values = values});
  add({.storages = {kBlockFp8}, .tokens = 3, .in = 512, .outs = {128}});
  constexpr int64_t kRealDepth = 14336;
  const bool forward = direction == Direction::forward;
  add({.tokens = 5, .in = forward ? kRealDepth : 16, .outs = {forward ? 16 : kRealDepth}});
}

void add_linears(std::vector<Case>& cases, Compute compute) {
  const auto add = [&](LinearSetup setup) {
    setup.compute = compute;
    cases.push_back(linear_case(setup));
  };
  const Storage in_place{.dtype = activation_dtype(compute)};
  for (const Storage& storage : {in_place, kBlockFp8, kNestedNf4}) {
    for (const bool dropout : {false, true}) {
      add({.storages = {storage}, .outs = {128, 32, 32}, .ranks = {16, 0, 8}, .dropout = dropout});
      add({.storages = {storage},
           .tokens = 7,
           .in = 37,
           .outs = {19, 45},
           .ranks = {3, 5},
           .spare = 0,
           .dropout = dropout});
    }
  }
  add({.storages = {transposed(in_place)}, .outs = {72}, .ranks = {4}, .bias = true});
  add({.storages = {transposed(kBlockFp8)},
       .outs = {72},
       .ranks = {4},
       .dropout = true,
       .transposed_factors = true});
  add({.storages = {in_place}, .ranks = {0, 70}});  // more than the spare room
  add({.storages = {in_place}, .ranks = {}, .bias = true});
  add({.storages = {in_place}, .tokens = 1});
  add({.storages = {in_place}, .tokens = 0});
  if (compute == Compute::fp8) return;

  for (const Storage& storage : {in_place, kNestedNf4}) {
    add({.storages = {storage}, .in = 72, .outs = {72, 64}, .ranks = {16}, .counts = {0, 130, 0, 1, 9, 0}});
    add({.storages = {storage}, .in = 37, .outs = {19}, .ranks = {3}, .counts = {4, 0, 33}, .spare = 0});
  }
  add({.storages = {in_place},
       .in = 136,
       .outs = {24},
       .ranks = {},
       .counts = {40, 0, 3},
       .spare = 0,
       .trained = true});
  add({.storages = {in_place}, .ranks = {8}, .counts = {0, 0}});
}

void add_grouped_encodings(std::vector<Case>& cases) {
  Storage wide_scales = kInt4;
  wide_scales.dtype = at::kFloat;
  wide_scales.block_cols = 96;
  Storage short_groups = kInt4;
  short_groups.dtype = at::kHalf;
  short_groups.block_cols = 8;
  for (const Storage& storage : {kMxfp4, kNvfp4, kInt4, wide_scales, short_groups}) {
    for (const at::ScalarType out : {at::kFloat, kBf16, at::kHalf}) {
      for (const Values values : {Values::ordinary, Values::non_finite})
        cases.push_back(
            widen_case({.storage = storage, .rows = 90, .cols = 96, .out = out, .values = values}));
    }
    cases.push_back(widen_add_round_case({.storage = storage, .rows = 9, .out = kBf16}));
  }
  for (const Compute compute : {Compute::fp32, Compute::bf16, Compute::fp16, Compute::fp8}) {
    for (const Direction direction : {Direction::forward, Direction::backward}) {
      cases.push_back(product_case({.compute = compute,
                                    .direction = direction,
                                    .storages = {kMxfp4, kNvfp4, kInt4},
                                    .in = 672,
                                    .outs = {19, 64, 45}}));
    }
    if (compute == Compute::fp8) continue;
    for (const Storage& storage : {kMxfp4, kNvfp4, kInt4}) {
      cases.push_back(linear_case({.compute = compute,
                                   .storages = {storage},
                                   .in = 96,
                                   .outs = {24, 24},
                                   .ranks = {8},
                                   .counts = {0, 9, 0, 1, 40, 0},
                                   .bias = true}));
    }
  }
}

void add_recurrent(std::vector<Case>& cases, at::ScalarType dtype) {
  cases.push_back(convolution_case({.dtype = dtype}));
  cases.push_back(convolution_case({.dtype = dtype, .lengths = {}}));
  cases.push_back(convolution_case({.dtype = dtype, .lengths = {2}, .channels = 3, .taps = 5}));
  cases.push_back(
      convolution_case({.dtype = dtype, .lengths = {70, 3}, .channels = 301, .taps = 3, .bias = true}));
  for (const bool delta : {false, true}) {
    const auto add = [&](RecurrenceSetup setup) {
      setup.dtype = dtype;
      setup.delta = delta;
      cases.push_back(recurrence_case(setup));
    };
    add({});
    add({.lengths = {}});
    add({.lengths = {64, 32, 33, 63, 1}, .key_heads = 2, .heads = 6, .key_dim = 7, .value_dim = 5});
    add({.lengths = {140}, .heads = 1, .key_dim = 128, .value_dim = 16});
    add({.lengths = {3, 70}, .heads = 1, .key_dim = 20, .value_dim = 70});
    // A GPU scans these in four stretches: with seams inside a chunk and at its start, and some empty.
    add({.lengths = {150, 170, 2, 510}, .heads = 1});
    add({.lengths = {128, 192, 236, 220}, .heads = 1});
    add({.values = Values::extreme});
  }
}

void add_routing_and_head(std::vector<Case>& cases, at::ScalarType dtype) {
  for (int flags = 0; flags < 4; ++flags) {
    const bool first = (flags & 1) != 0;
    const bool second = (flags & 2) != 0;
    cases.push_back(
        routing_case({.rows = {.dtype = dtype, .width = 37}, .sigmoid = first, .renormalise = second}));
    cases.push_back(head_case({.rows = {.dtype = dtype, .tokens = 9, .width = 37},
                               .table = first ? at::kHalf : at::kFloat,
                               .slices = first ? 1 : 4,
                               .softcap = second ? 3.0F : 0.0F}));
  }
  cases.push_back(
      routing_case({.rows = {.dtype = dtype, .tokens = 70, .width = 300}, .experts = 70, .chosen = 8}));
  for (const bool renormalise : {false, true}) {
    cases.push_back(routing_case({.rows = {.dtype = dtype, .tokens = 40},
                                  .experts = renormalise ? 96 : 64,
                                  .chosen = 6,
                                  .sigmoid = true,
                                  .renormalise = renormalise,
                                  .groups = renormalise ? 8 : 32,
                                  .kept_groups = 3,
                                  .scaled = true}));
  }
  cases.push_back(routing_case({.rows = {.dtype = dtype}, .scaled = true}));
  cases.push_back(routing_case({.rows = {.dtype = dtype}, .experts = 3, .chosen = 3}));
  cases.push_back(routing_case({.rows = {.dtype = dtype, .values = Values::extreme}, .chosen = 1}));
  cases.push_back(routing_case({.rows = {.dtype = dtype, .values = Values::non_finite}, .sigmoid = true}));
  cases.push_back(routing_case({.rows = {.dtype = dtype, .tokens = 0}}));
  cases.push_back(head_case({.rows = {.dtype = dtype, .width = 600, .values = Values::non_finite}}));
  cases.push_back(head_case({.rows = {.dtype = dtype}, .gradient = false}));
  cases.push_back(head_case({.rows = {.dtype = dtype, .tokens = 0}}));
}

void add_dense_products(std::vector<Case>& cases) {
  struct Shape {
    int64_t m, k, n, padding;
  };
  const std::vector<Shape> shapes{{70, 200, 16, 0}, {70, 16, 200, 8}, {48, 1100, 136, 0}, {136, 300, 48, 16},
                                  {13, 7, 5, 3},    {1, 1, 1, 0},     {0, 8, 8, 0},       {8, 0, 8, 0}};
  for (const auto& [dtype, out] : {std::pair{at::kFloat, at::kFloat}, {kBf16, at::kFloat}, {kBf16, kBf16}}) {
    for (const Shape& shape : shapes) {
      for (int flags = 0; flags < 8; ++flags) {
        cases.push_back(dense_case({.m = shape.m,
                                    .k = shape.k,
                                    .n = shape.n,
                                    .dtype = dtype,
                                    .out = out,
                                    .transpose_a = (flags & 1) != 0,
                                    .transpose_b = (flags & 2) != 0,
                                    .accumulate = (flags & 4) != 0,
                                    .padding = shape.padding}));
      }
    }
  }
}

void add_rows(std::vector<Case>& cases, const RowsSetup& rows) {
  for (const bool flag : {false, true}) {
    cases.push_back(norm_case({.rows = rows, .centered = flag, .weights = flag ? at::kHalf : kBf16}));
    // Without a branch an extreme row is all but constant, and its centred values are only rounding.
    cases.push_back(norm_case({.rows = rows,
                               .x = rows.dtype,
                               .centered = flag && rows.values != Values::extreme,
                               .residual = flag == (rows.values == Values::extreme)}));
    for (const Activation function : {Activation::silu, Activation::gelu, Activation::gelu_tanh,
                                      Activation::relu, Activation::relu_squared}) {
      cases.push_back(activation_case(rows, function, flag));
    }
    cases.push_back(softmax_case(rows, flag ? 30 : 0));
    cases.push_back(dropout_case(rows, flag ? 0.3F : 0));
  }
  cases.push_back(activation_case(rows, Activation::clamped_swiglu, /*gated=*/true));
  if (rows.values != Values::ordinary) return;
  for (const Activation function : {Activation::silu, Activation::sigmoid, Activation::identity})
    cases.push_back(gate_case(rows, function == Activation::identity ? 1 : 3, function));
}

void add_rope(std::vector<Case>& cases, at::ScalarType dtype) {
  for (const auto& [width, pairs] : {std::pair{64, 32}, {128, 32}, {256, 128}, {6, 3}, {23, 5}}) {
    for (int flags = 0; flags < 4; ++flags) {
      cases.push_back(rope_case({.rows = {.dtype = dtype, .width = width},
                                 .pairs = pairs,
                                 .gain = (flags & 1) != 0,
                                 .in_place = (flags & 2) != 0}));
      if (flags < 2)
        cases.push_back(rotate_heads_case(
            {.rows = {.dtype = dtype, .width = width}, .pairs = pairs, .gain = flags == 1}));
    }
  }
  cases.push_back(rope_case({.rows = {.dtype = dtype, .tokens = 0, .width = 64}, .gain = true}));
}

void add_attention(std::vector<Case>& cases, at::ScalarType operands) {
  const auto add = [&](AttentionSetup setup) {
    setup.operands = operands;
    cases.push_back(attention_case(setup));
  };
  add({});
  add({.lengths = {}});
  add({.lengths = {130, 64, 65}, .heads = 3, .kv_heads = 1});
  add({.lengths = {600}, .heads = 2, .kv_heads = 1, .head_dim = 16});
  add({.lengths = {600, 3}, .heads = 1, .kv_heads = 1, .head_dim = 8, .window = 70});
  for (const int64_t head_dim : {7, 20, 80, 128, 256}) add({.heads = 2, .head_dim = head_dim});
  for (const int64_t window : {2, 9}) add({.window = window});
  add({.window = 9, .softcap = 1.5F});
  add({.sinks = true});
  add({.lengths = {130, 2}, .head_dim = 20, .window = 9, .sinks = true, .values = Values::extreme});
  add({.heads = 2, .kv_heads = 1, .head_dim = 512});
  for (const int64_t window : {0, 9}) {
    add({.lengths = {7, 1, 70}, .key_lengths = {7, 30, 205}, .head_dim = 16, .window = window});
  }
  add({.lengths = {3, 20},
       .key_lengths = {150, 41},
       .head_dim = 16,
       .window = 30,
       .softcap = 2,
       .sinks = true});
  add({.lengths = {9, 5}, .key_lengths = {9, 14}, .heads = 2, .kv_heads = 1, .head_dim = 512});
  add({.causal = false});
  add({.kv_heads = 4, .bias = true});
  add({.lengths = {300, 9}, .head_dim = 16, .causal = false, .softcap = 2, .bias = true});
  add({.key_lengths = {70, 3, 1}, .kv_heads = 4, .causal = false});
  add({.key_lengths = {2, 45, 20}, .causal = false, .bias = true});
  for (const Values values : kUnusual) add({.values = values});
}

void add_optimizer(std::vector<Case>& cases) {
  cases.push_back(sum_of_squares_case(0, Values::ordinary));
  for (const int64_t count : {1, 38, 100'003}) {
    for (const Values values : {Values::ordinary, Values::extreme, Values::non_finite}) {
      cases.push_back(sum_of_squares_case(count, values));
    }
  }
  for (const int64_t step : {1, 7}) {
    for (const int64_t count : {0, 1, 37, 40'001}) cases.push_back(adamw_case(count, false, step));
    for (const int64_t blocks : {0, 1, 90}) cases.push_back(adamw_case(blocks * kMomentBlock, true, step));
  }
}

void add_generation(std::vector<Case>& cases, at::ScalarType dtype) {
  const auto attend = [&](CachedAttentionSetup setup) {
    setup.dtype = dtype;
    cases.push_back(cached_attention_case(setup));
  };
  attend({.lengths = {}});
  attend({.bias = true});
  attend({.lengths = {1, 6, 7, 50}, .capacity = 6, .softcap = 2, .sinks = true});
  attend({.lengths = {300}, .capacity = 300, .heads = 7, .kv_heads = 1, .head_dim = 12, .sinks = true});
  for (const int64_t head_dim : {3, 80, 192, 256, 260, 512, 520})
    attend({.lengths = {2, 37}, .capacity = 37, .heads = 6, .head_dim = head_dim});
  for (const Values values : kUnusual) attend({.values = values});

  for (const bool delta : {false, true}) {
    cases.push_back(advance_recurrence_case({.dtype = dtype, .lengths = {}, .delta = delta}));
    cases.push_back(advance_recurrence_case({dtype, {40, 1, 1, 6}, 2, 6, 7, 5, delta}));
    cases.push_back(advance_recurrence_case({dtype, {3, 4}, 1, 2, 128, 70, delta}));
  }
}

void add_sampling(std::vector<Case>& cases) {
  for (const Sampling& sampling : std::vector<Sampling>{{},
                                                        {.temperature = 3},
                                                        {.temperature = 5, .top_k = 3},
                                                        {.temperature = 2, .top_p = 0.3F},
                                                        {.temperature = 1, .top_p = 1e-30F},
                                                        {.temperature = 4, .min_p = 0.6F},
                                                        {4, 400, 0.7F, 0.2F}}) {
    for (const auto& [rows, vocabulary] : {std::pair{0, 9}, {2, 1}, {40, 37}, {3, 5003}})
      cases.push_back(sampling_case(rows, vocabulary, sampling));
    for (const Values values : kUnusual) cases.push_back(sampling_case(5, 70, sampling, values));
  }
}

std::vector<Case> make_all_cases() {
  std::vector<Case> cases;
  add_quantising(cases);
  add_widening(cases);
  for (const Compute compute : {Compute::fp32, Compute::bf16, Compute::fp16, Compute::fp8}) {
    add_frozen_products(cases, compute, Direction::forward);
    add_frozen_products(cases, compute, Direction::backward);
    add_linears(cases, compute);
  }
  add_grouped_encodings(cases);
  add_dense_products(cases);
  for (const at::ScalarType dtype : kActivationDtypes) {
    for (const auto& [tokens, width] : {std::pair{0, 64}, {3, 5}, {7, 37}, {70, 576}, {4, 5003}}) {
      add_rows(cases, {.dtype = dtype, .tokens = tokens, .width = width});
    }
    for (const Values values : kUnusual)
      add_rows(cases, {.dtype = dtype, .tokens = 9, .width = 72, .values = values});
    add_rope(cases, dtype);
    add_recurrent(cases, dtype);
    add_generation(cases, dtype);
    add_routing_and_head(cases, dtype);
  }
  for (const at::ScalarType operands : {at::kFloat, kBf16, at::kHalf}) add_attention(cases, operands);
  add_optimizer(cases);
  add_sampling(cases);
  return cases;
}

}  // namespace

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases = make_all_cases();
  return cases;
}

}  // namespace upcast::kernels::checks
