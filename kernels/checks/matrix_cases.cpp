#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "kernels/checks/trial.h"

namespace upcast::kernels::checks {
namespace {

int64_t blocks(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

std::string describe(const Storage& storage) {
  std::string name = storage.encoding == Encoding::nf4 ? "nf4" : c10::toString(storage.dtype);
  if (storage.encoding == Encoding::scaled)
    name += fmt::format("/{}x{}", storage.block_rows, storage.block_cols);
  if (storage.encoding == Encoding::nf4) name += fmt::format("/{}", storage.block_cols);
  return name + word_if(storage.nested, " nested") + word_if(storage.transposed, " transposed");
}

std::string describe(const MatrixSetup& setup) {
  return fmt::format("{} {}x{} to {}{}", describe(setup.storage), setup.rows, setup.cols,
                     c10::toString(setup.out), suffix(setup.values));
}

// Magnitudes from 2^low to 2^high, with both signs.
at::Tensor spread(Trial& trial, at::IntArrayRef shape, float low, float high) {
  const at::Tensor exponents = trial.uniform(shape, low, high).floor();
  return trial.uniform(shape) * exponents.exp2();
}

at::Tensor float_data(Trial& trial, const Storage& storage, at::IntArrayRef shape, Values values) {
  const bool one_byte = c10::elementSize(storage.dtype) == 1;
  if (one_byte && values == Values::non_finite) {
    const at::Tensor every_code = at::arange(shape[0] * shape[1], at::kLong) % 256;
    return every_code.to(at::kByte).view(storage.dtype).view(shape);
  }
  const at::Tensor data =
      values == Values::ordinary ? spread(trial, shape, -3, 2) : spread(trial, shape, -20, one_byte ? 9 : 16);
  if (values == Values::non_finite) with_element(with_element(data, 1, kNan), -1, -kInfinity);
  return data.to(storage.dtype);
}

Matrix make_matrix(Trial& trial, const Storage& storage, int64_t rows, int64_t cols, Values values) {
  Matrix matrix{.encoding = storage.encoding,
                .rows = rows,
                .cols = cols,
                .transposed = storage.transposed,
                .block_rows = storage.block_rows,
                .block_cols = storage.block_cols};
  if (storage.encoding != Encoding::nf4) {
    matrix.data = trial.place(float_data(trial, storage, {rows, cols}, values));
    if (storage.encoding == Encoding::scaled) {
      matrix.scales = trial.place(
          trial.uniform({blocks(rows, storage.block_rows), blocks(cols, storage.block_cols)}, 0.1F, 2));
    }
    return matrix;
  }
  const int64_t count = blocks(rows * cols, storage.block_cols);
  matrix.data = trial.place(trial.integers({blocks(rows * cols, 2)}, 256), at::kByte);
  if (storage.nested) {
    matrix.scales = trial.place(trial.integers({count}, 256), at::kByte);
    matrix.nested = trial.place(with_element(trial.uniform({blocks(count, 256) + 1}, 0.1F, 1), -1, 1.1F));
  } else {
    matrix.scales = trial.place(trial.uniform({count}, 0.1F, 2));
  }
  return matrix;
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

// cuBLAS may round a product to bf16 before adding it, which shows wherever the two terms cancel.
double accumulation_tolerance(const at::Tensor& sum) {
  return sum.is_cuda() && sum.scalar_type() == at::kBFloat16 ? 0x1p-7 : kSumTolerance;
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
  std::vector<std::string> storages;
  storages.reserve(setup.storages.size());
  for (const Storage& storage : setup.storages) storages.push_back(describe(storage));
  const std::string name =
      fmt::format("{} {} {} tokens, {} to {} in {}{}{}",
                  std::array{"fp32", "bf16", "fp16", "fp8"}[static_cast<size_t>(setup.compute)],
                  forward ? "forward" : "backward", tokens, setup.in, fmt::join(setup.outs, "+"),
                  fmt::join(storages, "+"), word_if(setup.padding > 0, " strided"), suffix(setup.values));

  const auto body = [=](Trial& trial) {
    std::vector<Matrix> parts;
    for (size_t i = 0; i < setup.outs.size() * std::max<size_t>(1, setup.counts.size()); ++i) {
      const size_t part = i % setup.outs.size();
      const Storage& storage = setup.storages[part % setup.storages.size()];
      const int64_t out = setup.outs[part];
      parts.push_back(make_matrix(trial, storage, storage.transposed ? setup.in : out,
                                  storage.transposed ? out : setup.in, Values::ordinary));
    }
    const int64_t outs = std::reduce(setup.outs.begin(), setup.outs.end());
    const at::Tensor x = product_input(trial, setup, tokens, forward ? setup.in : outs);
    if (setup.accumulate) {
      const at::Tensor sum = trial.place(trial.uniform({tokens, outs}, -8, 8), at::kBFloat16);
      trial.kernels.add_frozen_product(sum, x, parts);
      return Outputs{{"the sum", sum, accumulation_tolerance(sum), Scale::row}};
    }
    const at::Tensor y =
        experts ? trial.kernels.expert_product(x, setup.counts, parts, setup.direction, setup.compute)
                : trial.kernels.frozen_product(x, parts, setup.direction, setup.compute);
    // fp8 tensor cores keep fewer bits of a partial sum than fp32 has.
    const bool short_sums = setup.compute == Compute::fp8;
    return Outputs{{"the product", y, short_sums ? 2e-3 : kSumTolerance, Scale::row}};
  };
  const char* const of_one_matrix = setup.accumulate ? "add_frozen_product" : "frozen_product";
  return make_case(experts ? "expert_product" : of_one_matrix, name, body, setup.compute);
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
    return Outputs{
        {"the product", buffer, setup.accumulate ? accumulation_tolerance(buffer) : kSumTolerance}};
  };
  return make_case("dense_product", name, body,
                   setup.dtype == at::kBFloat16 ? std::optional(Compute::bf16) : std::nullopt);
}

}  // namespace upcast::kernels::checks
