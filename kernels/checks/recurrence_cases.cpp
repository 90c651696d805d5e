// The cases of the two operations that recurrent layers are made of.
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include "kernels/checks/trial.h"

namespace upcast::kernels::checks {
namespace {

at::Tensor positions_of(const Trial& trial, const std::vector<int64_t>& lengths) {
  std::vector<int64_t> positions;
  for (const int64_t length : lengths) {
    for (int64_t position = 0; position < length; ++position) positions.push_back(position);
  }
  return trial.place(at::tensor(positions));
}

// `values` on the device, with NaN between the tokens.
at::Tensor with_gaps(const Trial& trial, const at::Tensor& values, at::ScalarType dtype) {
  std::vector<int64_t> wider = values.sizes().vec();
  ++wider[1];
  const at::Tensor buffer = at::full(wider, kNan);
  buffer.slice(1, 1).copy_(values);
  return trial.place(buffer, dtype).slice(1, 1);
}

Outputs run(Trial& trial, const ConvolutionSetup& setup) {
  const Convolution convolution{
      .taps = trial.place(trial.uniform({setup.taps, setup.channels})),
      .bias = setup.bias ? trial.place(trial.uniform({setup.channels})) : at::Tensor(),
      .positions = positions_of(trial, setup.lengths)};
  const auto rows = [&] {
    return with_gaps(trial, trial.uniform({convolution.positions.size(0), setup.channels}), setup.dtype);
  };
  Outputs outputs{{"the output", rows(), kSumTolerance}, {"the gradient", rows(), kSumTolerance}};
  trial.kernels.convolve(outputs[0].values, rows(), convolution, Direction::forward);
  trial.kernels.convolve(outputs[1].values, rows(), convolution, Direction::backward);
  return outputs;
}

Outputs run(Trial& trial, const RecurrenceSetup& setup) {
  const Segments examples = make_segments(trial, setup.lengths);
  const RecurrenceSpec spec{&examples, positions_of(trial, setup.lengths), setup.delta};
  const int64_t tokens = examples.offsets.back();
  const bool extreme = setup.values == Values::extreme;
  const auto unit_vectors = [&] {
    const at::Tensor keys = trial.uniform({tokens, setup.key_heads, setup.key_dim}) + (extreme ? 2 : 0);
    return with_gaps(trial, keys / keys.square().sum(2, true).sqrt(), setup.dtype);
  };
  const auto values = [&] {
    return with_gaps(trial, trial.uniform({tokens, setup.heads, setup.value_dim}), setup.dtype);
  };
  const auto tensors = [&] {
    const at::Tensor speeds = trial.uniform({tokens, setup.heads}, -12, extreme ? 9 : -1).exp2();
    speeds.select(1, 0).mul_(0x1p-12);
    return RecurrenceTensors{unit_vectors(), unit_vectors(), values(), trial.place(-speeds),
                             trial.place(trial.uniform({tokens, setup.heads}, 0, 1))};
  };

  const RecurrenceTensors inputs = tensors();
  const RecurrenceTensors gradients = tensors();
  const at::Tensor out = trial.kernels.recurrence_forward(trial.context, inputs, spec);
  trial.kernels.recurrence_backward(trial.context, gradients, values(), inputs, spec);
  // A GPU rounds the operands of every product to bf16, as fused attention does.
  const double tolerance = setup.dtype == at::kFloat ? 2 * kSumTolerance : 2e-2;
  return {{"the output", out, tolerance},
          {"q's gradient", gradients.q, tolerance},
          {"k's gradient", gradients.k, tolerance},
          {"v's gradient", gradients.v, tolerance},
          {"the decays' gradient", gradients.log_decay, tolerance},
          {"the rates' gradient", gradients.rate, tolerance}};
}

}  // namespace

Case convolution_case(const ConvolutionSetup& setup) {
  const std::string name =
      fmt::format("{} [{}] x {}, {} taps{}", c10::toString(setup.dtype), fmt::join(setup.lengths, ", "),
                  setup.channels, setup.taps, word_if(setup.bias, " bias"));
  return make_case("convolution", name, [setup](Trial& trial) { return run(trial, setup); });
}

Case recurrence_case(const RecurrenceSetup& setup) {
  const std::string name =
      fmt::format("{} [{}], {}/{} heads of {} x {}{}{}", c10::toString(setup.dtype),
                  fmt::join(setup.lengths, ", "), setup.heads, setup.key_heads, setup.key_dim,
                  setup.value_dim, word_if(setup.delta, " delta"), suffix(setup.values));
  return make_case(
      "recurrence", name, [setup](Trial& trial) { return run(trial, setup); },
      setup.dtype == at::kBFloat16 ? std::optional(Compute::bf16) : std::nullopt);
}

}  // namespace upcast::kernels::checks
