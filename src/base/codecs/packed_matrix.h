// Matrices of any format, packed into bytes: their sizes, their views, and the way in and out on the host.
#pragma once

#include <span>

#include "kernels/reference/quantise.h"
#include "src/base/codecs/format.h"

namespace upcast {

using kernels::Blocks;
using kernels::divide_up;
using kernels::Grid;
using kernels::reference::block_maxima;
using kernels::reference::fit_scale;
using kernels::reference::for_chunks;
using kernels::reference::kChunkValues;
using kernels::reference::load_codes;
using kernels::reference::RowReader;
using kernels::reference::ScaleRule;
using kernels::reference::store_codes;

// The sizes in bytes of a Matrix's tensors, and where they start when packed one after another.
struct PackedSizes {
  PackedSizes() = default;
  PackedSizes(const WeightFormat& format, int64_t rows, int64_t cols);
  int64_t data = 0;
  int64_t scales_at = 0;
  int64_t nested_at = 0;
  int64_t total = 0;
};

// A matrix whose tensors are packed into uint8 `bytes`, on any device, from `offset` on. Nothing is copied.
kernels::Matrix view_matrix(const WeightFormat& format, int64_t rows, int64_t cols, const at::Tensor& bytes,
                            int64_t offset);
// The same over new, zeroed host memory.
kernels::Matrix new_matrix(const WeightFormat& format, int64_t rows, int64_t cols);
// The packed bytes of a matrix from new_matrix or quantise.
std::span<const std::byte> packed_bytes(const kernels::Matrix& matrix);

// Rounds to nearest, with fresh scales, into a new matrix. The format must have scales.
kernels::Matrix quantise(const WeightFormat& format, int64_t rows, int64_t cols, const RowReader& read,
                         const ScaleRule& rule = {});

// fp32 [rows, cols].
at::Tensor decode(const kernels::Matrix& matrix);

// One scale per block, in fp32; a single 1 for a format without scales.
std::vector<float> block_scales(const kernels::Matrix& matrix);

// Whether a matrix keeps its codes on its way from one format to the other.
bool same_codes(const WeightFormat& from, const WeightFormat& to);
// The values of a host matrix in a format that has the same_codes().
kernels::Matrix with_same_codes(const kernels::Matrix& matrix, const WeightFormat& to);

}  // namespace upcast
