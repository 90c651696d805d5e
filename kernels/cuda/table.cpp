// cuda_kernels(), and the operations that are one kernel of ours each.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include "kernels/arithmetic.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels {
namespace cuda {

void widen(const Matrix& matrix, const at::Tensor& out) {
  TORCH_CHECK(out.numel() == matrix.rows * matrix.cols && out.element_size() >= 2, "Cannot widen a ",
              matrix.rows, " x ", matrix.cols, " matrix into ", out.scalar_type(), out.sizes(), ".");
  launch(WidenArgs{.source = source(matrix), .out = array(out)});
}

namespace {

// What the kernels between products read and write.
Array activations(Array values) {
  TORCH_CHECK(values.type == Type::fp32 || values.type == Type::bf16, "Activations must be fp32 or bf16.");
  return values;
}

Array activations(const at::Tensor& tensor) {
  return activations(array(tensor));
}

at::Tensor widen_add_round(const Matrix& base, const at::Tensor& delta, const Rounding& rounding) {
  at::Tensor out = at::empty({base.rows, base.cols}, base.data.options().dtype(rounding.dtype));
  const at::Tensor dense_delta = delta.defined() ? delta.contiguous() : delta;
  launch(MergeArgs{.source = source(base),
                   .delta = floats(dense_delta),
                   .out = array(out),
                   .format = float_format(rounding.dtype),
                   .stochastic = rounding.stochastic_key && rounding.dtype != at::kFloat,
                   .key = rounding.stochastic_key.value_or(0)});
  return out;
}

NormResult norm_forward(const at::Tensor& x, const at::Tensor& branch, const NormWeights& weights,
                        at::ScalarType out_dtype) {
  const auto fp32 = x.options().dtype(at::kFloat);
  NormResult result{.sum = branch.defined() ? at::empty(x.sizes(), fp32) : x,
                    .out = at::empty(x.sizes(), fp32.dtype(out_dtype)),
                    .stats = at::empty({x.size(0), 2}, fp32)};
  launch(NormForwardArgs{.x = activations(x),
                         .branch = activations(branch),
                         .gain = floats(weights.gain),
                         .bias = floats(weights.bias),
                         .sum = branch.defined() ? floats(result.sum) : nullptr,
                         .out = activations(result.out),
                         .stats = floats(result.stats),
                         .tokens = x.size(0),
                         .width = x.size(1),
                         .centered = weights.centered,
                         .eps = weights.eps});
  return result;
}

at::Tensor norm_backward(const at::Tensor& d_out, const at::Tensor& d_sum, const at::Tensor& sum,
                         const at::Tensor& stats, const NormWeights& weights) {
  at::Tensor gradient = at::empty(sum.sizes(), stats.options());
  launch(NormBackwardArgs{.d_out = activations(d_out),
                          .d_sum = floats(d_sum),
                          .sum = activations(sum),
                          .stats = floats(stats),
                          .gain = floats(weights.gain),
                          .gradient = floats(gradient),
                          .tokens = sum.size(0),
                          .width = sum.size(1),
                          .centered = weights.centered});
  return gradient;
}

void rope(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation, bool backward) {
  const at::Tensor cos = rotation.cos.contiguous();
  const at::Tensor sin = rotation.sin.contiguous();
  launch(RopeArgs{.out = activations(rows(out)),
                  .out_stride = out.stride(0),
                  .x = activations(rows(x)),
                  .x_stride = x.defined() ? x.stride(0) : 0,
                  .cos = floats(cos),
                  .sin = floats(sin),
                  .gain = floats(rotation.gain),
                  .eps = rotation.eps,
                  .tokens = out.size(0),
                  .heads = static_cast<int>(out.size(1)),
                  .head_dim = static_cast<int>(out.size(2)),
                  .pairs = static_cast<int>(cos.size(1)),
                  .backward = backward});
}

void rope_forward(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation) {
  rope(out, x, rotation, false);
}

void rope_backward(const at::Tensor& gradient, const at::Tensor& x, const Rotation& rotation) {
  rope(gradient, rotation.gain.defined() ? x : at::Tensor(), rotation, true);
}

Function function_of(Activation function) {
  if (function == Activation::silu) return Function::silu;
  if (function == Activation::gelu) return Function::gelu;
  return function == Activation::gelu_tanh ? Function::gelu_tanh : Function::relu;
}

// The backward pass if `d_out` is defined.
at::Tensor activation(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated) {
  const int64_t width = gated ? x.size(1) / 2 : x.size(1);
  at::Tensor out = at::empty({x.size(0), d_out.defined() ? x.size(1) : width}, x.options());
  launch(ActivationArgs{.x = activations(x),
                        .d_out = activations(d_out),
                        .out = array(out),
                        .tokens = x.size(0),
                        .width = width,
                        .function = function_of(function),
                        .gated = gated});
  return out;
}

at::Tensor activation_forward(const at::Tensor& x, Activation function, bool gated) {
  return activation({}, x, function, gated);
}

at::Tensor softmax_chunk(const at::Tensor& logits, const at::Tensor& targets, float softcap) {
  at::Tensor result = at::empty({logits.size(0), 3}, logits.options().dtype(at::kFloat));
  const at::Tensor dense_targets = targets.contiguous();
  launch(SoftmaxArgs{.logits = activations(logits),
                     .targets = static_cast<const int64_t*>(address(dense_targets, at::kLong)),
                     .result = floats(result),
                     .tokens = logits.size(0),
                     .width = logits.size(1),
                     .softcap = softcap});
  return result;
}

at::Tensor dropout(const at::Tensor& x, const at::Tensor& token_keys, uint64_t key, float probability) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  const at::Tensor dense_keys = token_keys.contiguous();
  launch(DropoutArgs{.x = activations(x),
                     .out = array(out),
                     .token_keys = static_cast<const int64_t*>(address(dense_keys, at::kLong)),
                     .tokens = x.size(0),
                     .width = x.size(1),
                     .key = key,
                     .probability = probability});
  return out;
}

at::Tensor sum_of_squares(const at::Tensor& values) {
  const at::Tensor partials = at::empty({SumOfSquaresArgs::kPartials}, values.options().dtype(at::kDouble));
  at::Tensor result = at::empty({1}, partials.options());
  launch(SumOfSquaresArgs{.values = floats(values),
                          .size = values.numel(),
                          .partials = partials.data_ptr<double>(),
                          .result = result.data_ptr<double>()});
  return result;
}

void adamw(const at::Tensor& values, const at::Tensor& gradients, const Moment& first, const Moment& second,
           const AdamStep& step) {
  static_assert(AdamArgs::kBlock == kMomentBlock);
  const bool coded = first.scales.defined();
  TORCH_CHECK(!coded || values.numel() % kMomentBlock == 0, "8-bit moments come in whole blocks of ",
              kMomentBlock, ", but there are ", values.numel(), " values.");
  const at::ScalarType dtype = coded ? at::kByte : at::kFloat;
  launch(AdamArgs{.values = floats(values),
                  .gradients = floats(gradients),
                  .first = {address(first.data, dtype), floats(first.scales)},
                  .second = {address(second.data, dtype), floats(second.scales)},
                  .codebooks = coded ? codebooks() : nullptr,
                  .size = values.numel(),
                  .coefficients = adam_coefficients(step)});
}

Kernels make_table() {
  // By default LibTorch lets cuBLAS add the pieces of a split product in 16 bits, and an environment variable
  // can turn fp32 products into TF32.
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16AccumulationCuBLAS(false);
  return {.widen = widen,
          .widen_add_round = widen_add_round,
          .frozen_product = frozen_product,
          .add_frozen_product = add_frozen_product,
          .expert_product = expert_product,
          .dense_product = dense_product,
          .norm_forward = norm_forward,
          .norm_backward = norm_backward,
          .rope_forward = rope_forward,
          .rope_backward = rope_backward,
          .activation_forward = activation_forward,
          .activation_backward = activation,
          .attention_forward = attention_forward,
          .attention_backward = attention_backward,
          .softmax_chunk = softmax_chunk,
          .dropout = dropout,
          .sum_of_squares = sum_of_squares,
          .adamw = adamw};
}

}  // namespace
}  // namespace cuda

const Kernels& cuda_kernels() {
  static const Kernels table = cuda::make_table();
  return table;
}

}  // namespace upcast::kernels
