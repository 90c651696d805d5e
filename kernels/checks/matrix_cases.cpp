#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "kernels/checks/matrices.h"

namespace upcast::kernels::checks {
namespace {

std::string describe(const MatrixSetup& setup) {
  return fmt::format("{} {}x{} to {}{}", checks::describe(std::vector{setup.storage}), setup.rows, setup.cols,
                     c10::toString(setup.out), suffix(setup.values));
}

at::Tensor product_input(Trial& trial, const ProductSetup& setup, int64_t tokens, int64_t width) {
  at::Tensor x = trial.uniform({tokens, width + setup.padding});
  if (setup.values == Values::extreme) {
    // Some rows overflow fp16 and some underflow it; in backward the former must come out non-finite.
    x = x * trial.uniform({tokens, 1}, -40, 30).exp2();
    x.select(0, 1).zero_();
  }
  if (setup.values == Values::non_finite) with_element(with_element(x, 2, kNan), 2 * x.size(1), kInfinity);
  return trial.place(x, activation_dtype(setup.compute)).narrow(1, 0, width);
}

// cuBLAS may round a product to bf16 before adding it.
double accumulation_tolerance(const at::Tensor& sum, double otherwise) {
  return sum.is_cuda() && sum.scalar_type() == at::kBFloat16 ? kRoundedTwice : otherwise;
}

// [rows, cols] inside a larger buffer.
at::Tensor window(const at::Tensor& buffer, int64_t padding) {
  return buffer.narrow(1, padding, buffer.size(1) - 2 * padding);
}

at::Tensor dense_operand(Trial& trial, const DenseSetup& setup, int64_t rows, int64_t cols, bool transposed) {
  if (transposed) std::swap(rows, cols);
  const at::Tensor stored =
      window(trial.place(trial.uniform({rows, cols + 2 * setup.padding}), setup.dtype), setup.padding);
  return transposed ? stored.t() : stored;
}

}  // namespace

Case widen_case(const MatrixSetup& setup) {
  return make_case("widen", describe(setup), [setup](Trial& trial) {
    const at::Tensor out = trial.place(at::full({setup.rows, setup.cols}, 7.0F), setup.out);
    trial.kernels.widen(make_matrix(trial, setup.storage, setup.rows, setup.cols, setup.values), out);
    return Outputs{{"the matrix", out}};
  });
}

Case widen_add_round_case(const MatrixSetup& setup) {
  const std::string name =
      describe(setup) + word_if(setup.delta, " delta") + word_if(setup.stochastic, " stochastic");
  return make_case("widen_add_round", name, [setup](Trial& trial) {
    const Matrix base = make_matrix(trial, setup.storage, setup.rows, setup.cols, setup.values);
    const bool ordinary = setup.values == Values::ordinary;
    const at::Tensor delta = spread(trial, {setup.rows, setup.cols}, ordinary ? -10 : -30, ordinary ? 0 : 20);
    Rounding rounding{.dtype = setup.out};
    if (setup.stochastic) rounding.stochastic_key = 0xF00DFACE12345678ULL;
    return Outputs{{"the matrix", trial.kernels.widen_add_round(
                                      base, setup.delta ? trial.place(delta) : at::Tensor(), rounding)}};
  });
}

Case product_case(const ProductSetup& setup) {
  const bool experts = !setup.counts.empty();
  const bool forward = setup.direction == Direction::forward;
  const int64_t tokens = experts ? std::reduce(setup.counts.begin(), setup.counts.end()) : setup.tokens;
  const std::string name =
      fmt::format("{} {} {} tokens, {} to {} in {}{}{}{}", name_of(setup.compute),
                  forward ? "forward" : "backward", tokens, setup.in, fmt::join(setup.outs, "+"),
                  describe(setup.storages), word_if(setup.padding > 0, " strided"),
                  word_if(setup.extra, setup.by_rows ? " extras by rows" : " extra"), suffix(setup.values));

  const auto body = [=](Trial& trial) {
    const std::vector<Matrix> parts =
        make_parts(trial, setup.storages, setup.in, setup.outs, setup.counts.size());
    const int64_t outs = std::reduce(setup.outs.begin(), setup.outs.end());
    const at::Tensor x = product_input(trial, setup, tokens, forward ? setup.in : outs);
    double tolerance = product_tolerance(setup.compute, x.size(1));
    at::Tensor y;
    if (experts) {
      const Linear linear{.parts = parts, .compute = setup.compute, .ends = make_ends(trial, setup.counts)};
      y = forward ? trial.kernels.linear_forward(trial.context, x, linear).out
                  : trial.kernels.linear_backward(trial.context, x, {}, {}, linear);
    } else {
      std::vector<ExtraDepth> extras;
      if (setup.extra) {
        // Its terms are bf16 numbers, so it does not matter whether they are rounded
        // before the product is added.
        const int64_t width = forward ? setup.outs.back() : setup.in;
        extras.push_back({trial.place(trial.integers({tokens, 3}, 5) - 2, x.scalar_type()),
                          trial.place(trial.integers({3, width}, 5) - 2, x.scalar_type()),
                          forward ? outs - width : 0});
        if (setup.by_rows) {
          const at::Tensor a = extras.front().a;
          extras.push_back({a.slice(0, 1), extras.front().b.flip(0), extras.front().column, /*row=*/1});
          extras.front().a = a.slice(0, 0, 1);
        }
      }
      y = trial.kernels.frozen_product(trial.context, x, parts, setup.direction, setup.compute, extras);
      if (setup.extra)
        tolerance = setup.compute == Compute::fp8 ? kRoundedTwice : accumulation_tolerance(y, tolerance);
    }
    return Outputs{{"the product", y, tolerance, Scale::row}};
  };
  return make_case(experts ? "experts" : "frozen_product", name, body, setup.compute);
}

Case dense_case(const DenseSetup& setup) {
  const std::string name =
      fmt::format("{} [{}, {}]{} by [{}, {}]{} {} {}{}", c10::toString(setup.dtype), setup.m, setup.k,
                  word_if(setup.transpose_a, " transposed"), setup.k, setup.n,
                  word_if(setup.transpose_b, " transposed"), setup.accumulate ? "added to" : "into",
                  c10::toString(setup.out), word_if(setup.padding > 0, " strided"));
  const auto body = [setup](Trial& trial) {
    const at::Tensor a = dense_operand(trial, setup, setup.m, setup.k, setup.transpose_a);
    const at::Tensor b = dense_operand(trial, setup, setup.k, setup.n, setup.transpose_b);
    const at::Tensor before = trial.uniform({setup.m, setup.n + 2 * setup.padding});
    if (!setup.accumulate) window(before, setup.padding).fill_(kNan);
    const at::Tensor buffer = trial.place(before, setup.out);
    trial.kernels.dense_product(window(buffer, setup.padding), a, b, 0.75F, setup.accumulate);
    const double tolerance = product_tolerance(Compute::fp32, setup.k);
    return Outputs{
        {"the product", buffer, setup.accumulate ? accumulation_tolerance(buffer, tolerance) : tolerance}};
  };
  return make_case("dense_product", name, body,
                   setup.dtype == at::kBFloat16 ? std::optional(Compute::bf16) : std::nullopt);
}

}  // namespace upcast::kernels::checks
