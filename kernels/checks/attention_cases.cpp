#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "kernels/checks/trial.h"

namespace upcast::kernels::checks {
namespace {

std::string describe(const AttentionSetup& setup) {
  std::string name = fmt::format("{} [{}]", c10::toString(setup.operands), fmt::join(setup.lengths, ", "));
  if (!setup.key_lengths.empty()) name += fmt::format(" on [{}]", fmt::join(setup.key_lengths, ", "));
  name += fmt::format(", {}/{} heads of {}{}", setup.heads, setup.kv_heads, setup.head_dim,
                      word_if(setup.causal, " causal"));
  if (setup.window > 0) name += fmt::format(" window {}", setup.window);
  if (setup.softcap > 0) name += fmt::format(" cap {}", setup.softcap);
  if (setup.spare > 0) name += fmt::format(" spare {}", setup.spare);
  return name + word_if(setup.bias, " bias") + word_if(setup.sinks, " sinks") + suffix(setup.values);
}

// Slices of two fused buffers, each with a spare head at its end: [q | spare] and [k | v | spare].
struct Fused {
  at::Tensor queries;
  at::Tensor keys;

  Qkv slices(const AttentionSetup& setup) const {
    return {queries.narrow(1, 0, setup.heads), keys.narrow(1, 0, setup.kv_heads),
            keys.narrow(1, setup.kv_heads, setup.kv_heads)};
  }
};

// On the device, with `stride` between tokens. The gaps hold NaN, and so does a tile's worth of tokens after
// the last: kernels work in whole tiles, and nothing past the end may reach a result.
at::Tensor place_among_nans(const Trial& trial, const at::Tensor& values, at::ScalarType dtype,
                            int64_t stride = 0) {
  constexpr int64_t kTile = 256;
  const int64_t width = values.size(1) * values.size(2);
  const auto inside = [&](const at::Tensor& buffer) {
    return buffer.narrow(0, 0, values.size(0)).narrow(1, 0, width).unflatten(1, values.sizes().slice(1));
  };
  const at::Tensor buffer = at::full({values.size(0) + kTile, std::max(stride, width)}, kNan);
  inside(buffer).copy_(values);
  return inside(trial.place(buffer, dtype));
}

// Fused kernels also round the probabilities, and their gradient, to the operands' dtype.
double tolerance_of(at::ScalarType operands) {
  if (operands == at::kFloat) return 2 * kSumTolerance;
  return operands == at::kHalf ? 3e-3 : 2e-2;
}

Outputs run(Trial& trial, const AttentionSetup& setup) {
  const Segments queries = make_segments(trial, setup.lengths);
  const Segments keys = setup.key_lengths.empty() ? Segments{} : make_segments(trial, setup.key_lengths);
  AttentionSpec spec{.queries = &queries,
                     .keys = setup.key_lengths.empty() ? &queries : &keys,
                     .scale = 1 / std::sqrt(static_cast<float>(setup.head_dim)),
                     .causal = setup.causal,
                     .window = setup.window,
                     .softcap = setup.softcap,
                     .operand_dtype = setup.operands,
                     .spare = setup.spare,
                     .poison = true};
  const int64_t tokens = queries.offsets.back();
  const at::ScalarType dtype = setup.operands == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  const auto fused = [&] {
    return Fused{trial.uniform({tokens, setup.heads + 1, setup.head_dim}, -2, 2),
                 trial.uniform({spec.keys->offsets.back(), 2 * setup.kv_heads + 1, setup.head_dim}, -2, 2)};
  };
  const auto place = [&](const Fused& buffers) {
    return Fused{place_among_nans(trial, buffers.queries, dtype),
                 place_among_nans(trial, buffers.keys, dtype)};
  };

  const Fused values = fused();
  const at::Tensor d_out = trial.uniform({tokens, setup.heads, setup.head_dim});
  if (setup.values == Values::extreme) {
    values.slices(setup).v.mul_(0x1p22);
    d_out.mul_(0x1p-30);
  }
  if (setup.values == Values::non_finite) values.slices(setup).k.select(0, 0).select(1, 0).fill_(kNan);
  at::Tensor d_bias;
  if (setup.bias) {
    const int64_t reach = std::max(queries.longest, keys.longest) + 3;
    spec.bias = trial.place(trial.uniform({setup.heads, 2 * reach - 1}, -2, 2));
    d_bias = trial.place(trial.uniform(spec.bias.sizes()));
  }
  if (setup.sinks) {
    spec.sinks = trial.place(trial.uniform({setup.heads}, -2, 6));
    spec.d_sinks = trial.place(trial.uniform({setup.heads}));
  }

  const Qkv inputs = place(values).slices(setup);
  const AttentionResult result = trial.kernels.attention_forward(trial.context, inputs, spec);
  const at::Tensor d_rows = place_among_nans(trial, d_out, dtype, result.out.stride(0));
  const Qkv gradients = trial.kernels.attention_backward(trial.context, d_bias, d_rows, inputs, result, spec);

  // A NaN in the first example's first key reaches its output, and nothing of the other examples.
  const bool spoilt = setup.values == Values::non_finite;
  const int64_t first = spoilt ? queries.offsets[1] : 0;
  const int64_t first_key = spoilt ? spec.keys->offsets[1] : 0;
  const double tolerance = tolerance_of(setup.operands);
  Outputs outputs{{"the output", result.out.slice(0, first), tolerance},
                  {"the output's being finite", result.out.cpu().isfinite().all()},
                  {"q's gradient", gradients.q.slice(0, first), tolerance},
                  {"k's gradient", gradients.k.slice(0, first_key), tolerance},
                  {"v's gradient", gradients.v.slice(0, first_key), tolerance}};
  if (setup.bias) outputs.push_back({"the bias's gradient", d_bias, tolerance});
  if (setup.sinks) outputs.push_back({"the sinks' gradient", spec.d_sinks, tolerance});
  return outputs;
}

}  // namespace

Case attention_case(const AttentionSetup& setup) {
  return make_case(
      "attention", describe(setup), [setup](Trial& trial) { return run(trial, setup); },
      setup.operands == at::kBFloat16 ? std::optional(Compute::bf16) : std::nullopt);
}

}  // namespace upcast::kernels::checks
