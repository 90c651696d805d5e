#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "kernels/checks/trial.h"

namespace upcast::kernels::checks {
namespace {

std::string describe(const RowsSetup& rows) {
  return fmt::format("{} {}x{}{}", c10::toString(rows.dtype), rows.tokens, rows.width, suffix(rows.values));
}

// [tokens, width] within `bound`. Extreme rows are enlarged up to 2^`exponent` times, and one is zero. The
// non-finite values lie in the first two rows.
at::Tensor make_rows(Trial& trial, const RowsSetup& rows, int64_t width, float bound, float exponent) {
  at::Tensor x = trial.uniform({rows.tokens, width}, -bound, bound);
  if (rows.values == Values::extreme) {
    x = x * trial.uniform({rows.tokens, 1}, -exponent, exponent).exp2();
    x.select(0, 0).mul_(0);
    x.select(0, 1).copy_(trial.uniform({width}, -bound, bound) * std::exp2(exponent));
  }
  if (rows.values == Values::non_finite) with_element(with_element(x, 1, kNan), width + 2, kInfinity);
  return x;
}

at::Tensor strided_rows(Trial& trial, const RowsSetup& rows) {
  return trial.place(trial.uniform({rows.tokens, rows.width + 8}), rows.dtype).narrow(1, 0, rows.width);
}

const char* name_of(Activation function) {
  return std::array{"silu",         "gelu",    "gelu_tanh", "relu",
                    "relu_squared", "sigmoid", "identity",  "clamped_swiglu"}
      .at(static_cast<size_t>(function));
}

Moment make_moment(Trial& trial, int64_t count, bool eight_bit, bool is_signed, bool fresh) {
  const float largest = fresh ? 0.0F : (is_signed ? 0.1F : 0.01F);
  if (!eight_bit) return {trial.place(trial.uniform({count}, is_signed ? -largest : 0, largest))};
  return {trial.place(trial.integers({count}, fresh ? 1 : 256), at::kByte),
          trial.place(trial.uniform({count / kMomentBlock}, largest / 2, largest))};
}

void add_moment(Outputs& outputs, const std::string& name, const Moment& moment) {
  if (!moment.scales.defined()) {
    outputs.push_back({name, moment.data, 1e-6});
    return;
  }
  // A value on the border of two codes may take either, but the codes must not lean one way.
  outputs.push_back({name + "'s codes", moment.data, 1, Scale::one});
  outputs.push_back({name + "'s mean code", moment.data.cpu().to(at::kDouble).mean(), 0.01, Scale::one});
  outputs.push_back({name + "'s scales", moment.scales, 1e-6});
}

}  // namespace

Case norm_case(const NormSetup& setup) {
  const std::string name =
      fmt::format("{} from {}{}{}", describe(setup.rows), c10::toString(setup.x),
                  word_if(setup.centered, " centered"), word_if(setup.residual, " residual"));
  return make_case("norm", name, [setup](Trial& trial) {
    const RowsSetup& rows = setup.rows;
    const auto like_x = [&](at::ScalarType dtype) {
      return trial.place(trial.uniform({rows.tokens, rows.width}), dtype);
    };
    const at::Tensor x = trial.place(make_rows(trial, rows, rows.width, 2, 20) + 0.5, setup.x);
    NormWeights weights{.gain = trial.place(trial.uniform({rows.width}, 0.5F, 2), setup.weights),
                        .centered = setup.centered,
                        .eps = 1e-3F,
                        .gain_offset = setup.weights == at::kFloat ? 0.0F : 1.0F};
    if (setup.centered) weights.bias = trial.place(trial.uniform({rows.width}), setup.weights);
    const RowFormat format{rows.dtype, setup.residual ? 64 : 0};
    const at::Tensor branch = setup.residual ? like_x(rows.dtype) : at::Tensor();
    const at::Tensor d_sum = setup.residual ? like_x(at::kFloat) : at::Tensor();
    const NormResult result = trial.kernels.norm_forward(x, branch, weights, format);
    const NormGradient d_x = trial.kernels.norm_backward(strided_rows(trial, rows), d_sum, result.sum,
                                                         result.stats, weights, format);
    Outputs outputs{{"the sum", result.sum},
                    {"the output", result.out, kSumTolerance, Scale::row},
                    {"the gradient", d_x.sum, kSumTolerance, Scale::row},
                    {"the rounded gradient", d_x.rounded, kSumTolerance, Scale::row}};
    if (rows.values == Values::ordinary) outputs.push_back({"the statistics", result.stats, kSumTolerance});
    return outputs;
  });
}

Case rope_case(const RopeSetup& setup) {
  const std::string name =
      fmt::format("{}, {} heads, {} pairs{}{}", describe(setup.rows), setup.heads, setup.pairs,
                  word_if(setup.gain, " normed"), word_if(setup.in_place, " in place"));
  return make_case("rope", name, [setup](Trial& trial) {
    const RowsSetup& rows = setup.rows;
    // The heads lie between two others that must stay as they are.
    const auto fused = [&] {
      return trial.place(trial.uniform({rows.tokens, setup.heads + 2, rows.width}), rows.dtype);
    };
    const auto heads = [&](const at::Tensor& all) { return all.narrow(1, 1, setup.heads); };
    const at::Tensor angles = trial.uniform({rows.tokens, setup.pairs}, -3, 3);
    Rotation rotation{.cos = trial.place(angles.cos()), .sin = trial.place(angles.sin()), .eps = 1e-3F};
    if (setup.gain) rotation.gain = trial.place(trial.uniform({rows.width}, 0.5F, 2));
    const at::Tensor x = fused();
    const at::Tensor gradient = fused();
    trial.kernels.rope_backward(heads(gradient), setup.gain ? heads(x) : at::Tensor(), rotation);
    const at::Tensor out = setup.in_place ? x : fused().narrow(1, 0, setup.heads).contiguous();
    trial.kernels.rope_forward(setup.in_place ? heads(x) : out, heads(x), rotation);
    return Outputs{{"the output", out, kSumTolerance}, {"the gradient", gradient, kSumTolerance}};
  });
}

Case rotate_heads_case(const RopeSetup& setup) {
  const std::string name = fmt::format("{}, {} query heads, {} pairs{}, all at once", describe(setup.rows),
                                       setup.heads, setup.pairs, word_if(setup.gain, " normed"));
  return make_case("rope", name, [setup](Trial& trial) {
    const RowsSetup& rows = setup.rows;
    const auto fused = [&] {
      return trial.place(trial.uniform({rows.tokens, setup.heads + 2, rows.width}), rows.dtype);
    };
    const at::Tensor angles = trial.uniform({rows.tokens, setup.pairs}, -3, 3);
    const at::Tensor x = fused();
    Outputs outputs;
    for (const Direction direction : {Direction::forward, Direction::backward}) {
      const at::Tensor in = fused();
      const at::Tensor out = fused();
      const auto job = [&](int64_t first, int64_t count, bool turns) {
        HeadRotation heads{out.narrow(1, first, count), in.narrow(1, first, count).contiguous()};
        if (turns)
          heads.rotation = {.cos = trial.place(angles.cos()), .sin = trial.place(angles.sin()), .eps = 1e-3F};
        if (!turns || !setup.gain) return heads;
        heads.x = x.narrow(1, first, count);
        heads.rotation.gain = trial.place(trial.uniform({rows.width}, -0.5F, 1), at::kBFloat16);
        heads.rotation.gain_offset = 1;
        return heads;
      };
      trial.kernels.rotate_heads(
          std::array{job(0, setup.heads, true), job(setup.heads, 1, true), job(setup.heads + 1, 1, false)},
          direction);
      outputs.push_back(
          {direction == Direction::forward ? "the output" : "the gradient", out, kSumTolerance});
    }
    return outputs;
  });
}

Case activation_case(const RowsSetup& rows, Activation function, bool gated) {
  const std::string name =
      fmt::format("{}{} {}", name_of(function), word_if(gated, " gated"), describe(rows));
  return make_case("activation", name, [=](Trial& trial) {
    const float bound = function == Activation::clamped_swiglu ? 2 * kSwigluLimit : 6;
    const at::Tensor x =
        trial.place(make_rows(trial, rows, rows.width * (gated ? 2 : 1), bound, 20), rows.dtype);
    const at::Tensor d_out = strided_rows(trial, rows);
    const int64_t spare = gated ? 64 : 0;
    Outputs outputs{{"the output", trial.kernels.activation_forward(x, function, gated, spare), kSumTolerance,
                     Scale::row}};
    // A slope at a non-finite point is a matter of convention.
    if (rows.values != Values::non_finite) {
      outputs.push_back({"the gradient", trial.kernels.activation_backward(d_out, x, function, gated, spare),
                         kSumTolerance, Scale::row});
    }
    return outputs;
  });
}

Case gate_case(const RowsSetup& rows, int64_t heads, Activation function) {
  const std::string name = fmt::format("{} gate on {} heads of {}", name_of(function), heads, describe(rows));
  return make_case("activation", name, [=](Trial& trial) {
    // Each head has both factors, and a gap.
    const auto pair = [&] {
      const at::Tensor both =
          trial.place(trial.uniform({rows.tokens, heads, 2 * rows.width + 8}, -6, 6), rows.dtype);
      return Gated{both.narrow(2, rows.width, rows.width), both.narrow(2, 0, rows.width)};
    };
    const Gated inputs = pair();
    const Gated gradients = pair();
    const at::Tensor out = pair().gate;
    trial.kernels.gate_forward(out, inputs, function);
    trial.kernels.gate_backward(gradients, gradients.x, inputs, function);
    return Outputs{{"the output", out, kSumTolerance},
                   {"the gate's gradient", gradients.gate, kSumTolerance},
                   {"the other gradient", gradients.x, kSumTolerance}};
  });
}

Case softmax_case(const RowsSetup& rows, float softcap) {
  return make_case("softmax_chunk", fmt::format("{} cap {}", describe(rows), softcap), [=](Trial& trial) {
    const at::Tensor values = make_rows(trial, rows, rows.width, 8, 10);
    const at::Tensor targets = trial.integers({rows.tokens}, rows.width + rows.width / 2) - rows.width / 4;
    if (rows.values == Values::non_finite) {
      // The infinity is a target, and so is a NaN; the fourth row's -inf is an ordinary masked logit.
      with_element(with_element(values, 2 * rows.width, kNan), 3 * rows.width + 1, -kInfinity);
      with_element(with_element(with_element(targets, 0, 0), 1, 2), 2, 0);
    } else if (rows.tokens > 2) {
      with_element(values, 3 * rows.width - 1, 30);  // a target whose probability rounds to 1
      with_element(targets, 2, static_cast<float>(rows.width - 1));
    }
    const at::Tensor padded = at::constant_pad_nd(values, {0, softcap > 0 ? 3 : 0}, kNan);
    const at::Tensor logits = trial.place(padded, rows.dtype).narrow(1, 0, rows.width);
    const at::Tensor stats = trial.kernels.softmax_chunk(logits, trial.place(targets), softcap).cpu();
    const int64_t first = rows.values == Values::non_finite ? 3 : 0;
    // An error in z is a relative one in exp(z), and the slope of a saturated cap is all rounding.
    const double tolerance = softcap > 0 ? 1e-4 : kSumTolerance;
    return Outputs{{"the weights", logits.slice(0, first), tolerance, softcap > 0 ? Scale::one : Scale::row},
                   {"the maximum", stats.slice(0, first).narrow(1, 0, 1), kSumTolerance},
                   {"the sum", stats.narrow(1, 1, 1), tolerance, Scale::row},
                   {"the sum's being NaN", stats.narrow(1, 1, 1).isnan()},
                   {"the target's logit", stats.slice(0, first).narrow(1, 2, 1), kSumTolerance}};
  });
}

Case dropout_case(const RowsSetup& rows, float probability) {
  return make_case("dropout", fmt::format("{} p {}", describe(rows), probability), [=](Trial& trial) {
    const at::Tensor x = trial.place(make_rows(trial, rows, rows.width, 1, 20), rows.dtype);
    const at::Tensor keys = trial.place((trial.integers({rows.tokens}, 1000) - 500) * 0x1234567890ABCDLL);
    return Outputs{{"the output", trial.kernels.dropout(x, keys, 0xFEDCBA9876543210ULL, probability)}};
  });
}

Case sum_of_squares_case(int64_t count, Values values) {
  return make_case("sum_of_squares", fmt::format("{}{}", count, suffix(values)), [=](Trial& trial) {
    const at::Tensor x = trial.uniform({count}) * (values == Values::extreme ? 3e38F : 1.0F);
    if (values == Values::non_finite) with_element(x, -1, count % 2 == 0 ? kNan : -kInfinity);
    return Outputs{{"the sum", trial.kernels.sum_of_squares(trial.place(x)), 1e-12}};
  });
}

Case adamw_case(int64_t count, bool eight_bit, int64_t step) {
  const std::string name = fmt::format("{}{} step {}", count, word_if(eight_bit, " 8-bit"), step);
  return make_case("adamw", name, [=](Trial& trial) {
    const at::Tensor values = trial.place(trial.uniform({count}, -0.1F, 0.1F));
    const at::Tensor gradients = trial.uniform({count}, -100, 100);
    gradients.narrow(0, 0, std::min(count / 2, kMomentBlock)).zero_();
    const Moment first = make_moment(trial, count, eight_bit, true, step == 1);
    const Moment second = make_moment(trial, count, eight_bit, false, step == 1);
    trial.kernels.adamw(values, trial.place(gradients), first, second,
                        {.gradient_factor = 0.003,
                         .learning_rate = 0.01,
                         .beta1 = 0.9,
                         .beta2 = 0.99,
                         .eps = 1e-3,
                         .weight_decay = 0.1,
                         .step = step});
    Outputs outputs{{"the values", values, 1e-6}};
    add_moment(outputs, "the first moment", first);
    add_moment(outputs, "the second moment", second);
    return outputs;
  });
}

}  // namespace upcast::kernels::checks
