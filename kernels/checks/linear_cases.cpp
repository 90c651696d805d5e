#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "kernels/arithmetic.h"
#include "kernels/checks/matrices.h"
#include "kernels/spare.h"

namespace upcast::kernels::checks {
namespace {

std::string describe(const LinearSetup& setup) {
  return fmt::format(
      "{} {}, {} to {} in {}, ranks {}{}{}{}{}{}", name_of(setup.compute),
      setup.counts.empty() ? fmt::format("{} tokens", setup.tokens)
                           : fmt::format("{} experts", setup.counts.size()),
      setup.in, fmt::join(setup.outs, "+"), describe(setup.storages), fmt::join(setup.ranks, "+"),
      word_if(setup.spare > 0, " spare"), word_if(setup.dropout, " dropout"), word_if(setup.bias, " bias"),
      word_if(setup.transposed_factors, " transposed factors"), word_if(setup.trained, " trained"));
}

// Moves the parts into one buffer, as a gather leaves them. Every other byte of it is NaN.
void gather(const Trial& trial, std::vector<Matrix>& parts, const LinearSetup& setup) {
  const auto has_room = [&](const Storage& storage) {
    return storage.encoding == Encoding::plain && storage.dtype == activation_dtype(setup.compute);
  };
  const int64_t spare = std::ranges::all_of(setup.storages, has_room) ? setup.spare : 0;
  std::vector<std::pair<at::Tensor*, int64_t>> places;
  int64_t size = 0;
  const auto align = [&] { size = round_up(size, 16); };
  for (size_t i = 0; i < parts.size(); ++i) {
    Matrix& part = parts[i];
    part.spare = spare;
    for (at::Tensor* tensor : {&part.data, &part.scales, &part.nested}) {
      if (!tensor->defined()) continue;
      if (spare == 0) align();
      places.emplace_back(tensor, size);
      size += (tensor->numel() + spare * part.rows) * tensor->element_size();
    }
    if ((i + 1) % setup.outs.size() != 0) continue;
    size += spare * (part.cols + spare) * part.data.element_size();
    align();
  }
  const at::Tensor bytes = trial.place(at::full({size}, 255, at::kByte));
  for (const auto& [tensor, offset] : places) {
    std::vector<int64_t> strides = tensor->strides().vec();
    if (spare > 0) strides = {tensor->size(1) + spare, 1};
    *tensor = bytes.view(tensor->scalar_type())
                  .as_strided(tensor->sizes(), strides, offset / tensor->element_size())
                  .copy_(*tensor);
  }
}

// Multiples of 1/8. Their thin products are exact in fp32, so every backend rounds those alike, and the
// comparison can be strict enough to show a second rounding of the result.
at::Tensor coarse(Trial& trial, at::IntArrayRef shape) {
  return (trial.uniform(shape) * 8).round() / 8;
}

std::vector<LowRank> make_loras(Trial& trial, const LinearSetup& setup) {
  const auto make = [&](int64_t rows, int64_t cols, at::ScalarType dtype) {
    std::vector<int64_t> shape = {rows, cols};
    if (setup.transposed_factors) std::swap(shape[0], shape[1]);
    if (!setup.counts.empty()) shape.insert(shape.begin(), std::ssize(setup.counts));
    const at::Tensor values = trial.place(coarse(trial, shape) / 4, dtype);
    return setup.transposed_factors ? values.mT() : values;
  };
  const at::ScalarType dtype = activation_dtype(setup.compute);
  std::vector<LowRank> loras;
  int64_t column = 0;
  for (size_t i = 0; i < setup.ranks.size(); column += setup.outs[i++]) {
    const int64_t rank = setup.ranks[i];
    const int64_t out =
        setup.counts.empty() ? setup.outs[i] : std::reduce(setup.outs.begin(), setup.outs.end());
    if (rank == 0) continue;
    loras.push_back({.a = make(rank, setup.in, dtype),
                     .b = make(out, rank, dtype),
                     .scale = 0.75F * static_cast<float>(i + 1),
                     .column = column,
                     .dropout_key = 77 + i,
                     .d_a = make(rank, setup.in, at::kFloat),
                     .d_b = make(out, rank, at::kFloat)});
  }
  return loras;
}

Outputs run(Trial& trial, const LinearSetup& setup) {
  const at::ScalarType dtype = activation_dtype(setup.compute);
  const int64_t tokens =
      setup.counts.empty() ? setup.tokens : std::reduce(setup.counts.begin(), setup.counts.end());
  const int64_t out = std::reduce(setup.outs.begin(), setup.outs.end());
  const auto rows = [&](int64_t width) {
    const at::Tensor whole = at::full({tokens, width + setup.spare}, kNan);
    whole.narrow(1, 0, width).copy_(coarse(trial, {tokens, width}));
    return trial.place(whole, dtype).narrow(1, 0, width);
  };
  std::vector<Matrix> parts = make_parts(trial, setup.storages, setup.in, setup.outs, setup.counts.size());
  gather(trial, parts, setup);
  const std::vector<LowRank> loras = make_loras(trial, setup);
  const Linear linear{
      .parts = parts,
      .compute = setup.compute,
      .loras = loras,
      .bias = setup.bias ? trial.place(trial.uniform(setup.counts.empty()
                                                         ? std::vector{out}
                                                         : std::vector{std::ssize(setup.counts), out}),
                                       dtype)
                         : at::Tensor(),
      .dropout = setup.dropout ? 0.5F : 0.0F,
      .token_keys = trial.place(at::arange(tokens, at::kLong)),
      .ends = make_ends(trial, setup.counts),
      .d_weights = setup.trained ? trial.place(trial.uniform({std::ssize(setup.counts), out, setup.in}))
                                 : at::Tensor()};

  const at::Tensor x = rows(setup.in);
  const at::Tensor d_out = rows(out);
  const LinearResult result = trial.kernels.linear_forward(trial.context, x, linear);
  trial.context.end_visit();
  const at::Tensor d_x = trial.kernels.linear_backward(trial.context, d_out, x, result.thin, linear);

  // LoRA's term is a product of its own in fp8, and beside weights that are used in
  // place without room for it.
  const bool in_place =
      std::ranges::all_of(parts, [&](const Matrix& part) { return part.data.scalar_type() == dtype; });
  const bool has_room = std::reduce(setup.ranks.begin(), setup.ranks.end()) <= setup.spare;
  const bool adds = !loras.empty() && (setup.compute == Compute::fp8 || (in_place && !has_room));
  const auto tolerance = [&](int64_t depth, bool twice) {
    return dtype == at::kBFloat16 && twice ? kRoundedTwice : product_tolerance(setup.compute, depth);
  };
  Outputs outputs{{"the output", result.out, tolerance(setup.in, adds || setup.bias), Scale::row},
                  {"the input's gradient", d_x,
                   tolerance(out, adds || setup.dropout) * (setup.dropout ? 2 : 1), Scale::row},
                  {"the input", x},
                  {"the output's gradient", d_out}};
  for (const LowRank& lora : loras) {
    outputs.push_back({"a's gradient", lora.d_a, product_tolerance(Compute::fp32, tokens)});
    outputs.push_back({"b's gradient", lora.d_b, product_tolerance(Compute::fp32, tokens)});
  }
  if (setup.trained)
    outputs.push_back({"the weights' gradient", linear.d_weights, product_tolerance(Compute::fp32, tokens)});
  return outputs;
}

}  // namespace

Case linear_case(const LinearSetup& setup) {
  return make_case(
      setup.counts.empty() ? "linear" : "experts", describe(setup),
      [setup](Trial& trial) { return run(trial, setup); }, setup.compute);
}

}  // namespace upcast::kernels::checks
