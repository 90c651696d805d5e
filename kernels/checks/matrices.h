// Weights for the cases of products.
#pragma once

#include "kernels/checks/trial.h"

namespace upcast::kernels::checks {

// Magnitudes from 2^low to 2^high, with both signs.
at::Tensor spread(Trial& trial, at::IntArrayRef shape, float low, float high);

Matrix make_matrix(Trial& trial, const Storage& storage, int64_t rows, int64_t cols, Values values);

// A matrix [out, in] for each of `outs` and each expert. The parts take the storages in turn.
std::vector<Matrix> make_parts(Trial& trial, const std::vector<Storage>& storages, int64_t in,
                               const std::vector<int64_t>& outs, size_t experts);

// int32 [experts], as Linear takes them. Undefined without experts.
at::Tensor make_ends(const Trial& trial, const std::vector<int64_t>& counts);

std::string describe(const std::vector<Storage>& storages);
const char* name_of(Compute compute);

// What a product of that depth may be off by, as a share of its row's largest value. Tensor cores cut a
// running sum off at fp32's last place after every 16 terms. Those for fp8 keep fewer bits,
// but only over 128 terms.
double product_tolerance(Compute compute, int64_t depth);

// For a sum whose terms are rounded to bf16 one by one, which shows wherever they cancel.
inline constexpr double kRoundedTwice = 0x1p-7;

}  // namespace upcast::kernels::checks
