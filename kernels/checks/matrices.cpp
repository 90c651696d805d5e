#include "kernels/checks/matrices.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "kernels/arithmetic.h"

namespace upcast::kernels::checks {
namespace {

std::string name_of(const Storage& storage) {
  if (storage.encoding == Encoding::int4)
    return fmt::format("int4/{} {}", storage.block_cols, c10::toString(storage.dtype));
  if (is_grouped(storage.encoding)) return storage.encoding == Encoding::mxfp4 ? "mxfp4" : "nvfp4";
  std::string name = storage.encoding == Encoding::nf4 ? "nf4" : c10::toString(storage.dtype);
  if (storage.encoding == Encoding::scaled)
    name += fmt::format("/{}x{}", storage.block_rows, storage.block_cols);
  if (storage.encoding == Encoding::nf4) name += fmt::format("/{}", storage.block_cols);
  return name + word_if(storage.nested, " nested") + word_if(storage.transposed, " transposed");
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

// With non-finite values, one-byte scales take every code.
void fill_grouped(Trial& trial, const Storage& storage, Values values, Matrix& matrix) {
  const std::vector shape{matrix.rows, matrix.cols / storage.block_cols};
  matrix.data = trial.place(trial.integers({matrix.rows, matrix.cols / 2}, 256), at::kByte);
  const bool is_mx = storage.encoding == Encoding::mxfp4;
  const at::ScalarType dtype = is_mx                                 ? at::kFloat8_e8m0fnu
                               : storage.encoding == Encoding::nvfp4 ? at::kFloat8_e4m3fn
                                                                     : storage.dtype;
  matrix.scales =
      trial.place(values == Values::non_finite ? float_data(trial, {.dtype = dtype}, shape, values)
                                               : trial.uniform(shape, 0.02F, 0.4F).to(dtype));
  if (storage.encoding == Encoding::nvfp4) matrix.nested = trial.place(trial.uniform({2}, 0.7F, 1.3F));
}

}  // namespace

at::Tensor spread(Trial& trial, at::IntArrayRef shape, float low, float high) {
  const at::Tensor exponents = trial.uniform(shape, low, high).floor();
  return trial.uniform(shape) * exponents.exp2();
}

Matrix make_matrix(Trial& trial, const Storage& storage, int64_t rows, int64_t cols, Values values) {
  Matrix matrix{.encoding = storage.encoding,
                .rows = rows,
                .cols = cols,
                .transposed = storage.transposed,
                .block_rows = storage.block_rows,
                .block_cols = storage.block_cols};
  if (is_grouped(storage.encoding)) {
    fill_grouped(trial, storage, values, matrix);
    return matrix;
  }
  if (storage.encoding != Encoding::nf4) {
    matrix.data = trial.place(float_data(trial, storage, {rows, cols}, values));
    if (storage.encoding == Encoding::scaled) {
      matrix.scales = trial.place(
          trial.uniform({divide_up(rows, storage.block_rows), divide_up(cols, storage.block_cols)}, 0.1F, 2));
    }
    return matrix;
  }
  const int64_t count = divide_up(rows * cols, storage.block_cols);
  matrix.data = trial.place(trial.integers({divide_up(rows * cols, 2)}, 256), at::kByte);
  if (storage.nested) {
    matrix.scales = trial.place(trial.integers({count}, 256), at::kByte);
    matrix.nested = trial.place(with_element(trial.uniform({divide_up(count, 256) + 1}, 0.1F, 1), -1, 1.1F));
  } else {
    matrix.scales = trial.place(trial.uniform({count}, 0.1F, 2));
  }
  return matrix;
}

std::vector<Matrix> make_parts(Trial& trial, const std::vector<Storage>& storages, int64_t in,
                               const std::vector<int64_t>& outs, size_t experts) {
  std::vector<Matrix> parts;
  for (size_t i = 0; i < outs.size() * std::max<size_t>(1, experts); ++i) {
    const size_t part = i % outs.size();
    const Storage& storage = storages[part % storages.size()];
    parts.push_back(make_matrix(trial, storage, storage.transposed ? in : outs[part],
                                storage.transposed ? outs[part] : in, Values::ordinary));
  }
  return parts;
}

at::Tensor make_ends(const Trial& trial, const std::vector<int64_t>& counts) {
  return counts.empty() ? at::Tensor() : trial.place(at::tensor(counts).cumsum(0), at::kInt);
}

std::string describe(const std::vector<Storage>& storages) {
  std::vector<std::string> names;
  names.reserve(storages.size());
  for (const Storage& storage : storages) names.push_back(name_of(storage));
  return fmt::format("{}", fmt::join(names, "+"));
}

const char* name_of(Compute compute) {
  return std::array{"fp32", "bf16", "fp16", "fp8"}[static_cast<size_t>(compute)];
}

double product_tolerance(Compute compute, int64_t depth) {
  return compute == Compute::fp8 ? 2e-3 : std::max(kSumTolerance, static_cast<double>(depth) / 16 * 0x1p-23);
}

}  // namespace upcast::kernels::checks
