// Quantising and decoding on the host. No result depends on the number of threads.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "src/base/grid.h"

namespace upcast {

inline constexpr int64_t kNestedBlock = 256;  // NF4 scales that share one scale of their own

// Which scales a file can hold.
struct ScaleRule {
  at::ScalarType dtype = at::kFloat;  // fp32, bf16 or fp16
  bool power_of_two = false;
  std::optional<float> nested_offset;  // unset: the mean of the scales, as bitsandbytes takes
};

// The sizes in bytes of a Matrix's tensors, and where they start when packed one after another.
struct PackedSizes {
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

// Gives `count` rows from `first` on: contiguous fp32.
using RowReader = std::function<at::Tensor(int64_t first, int64_t count)>;

// Rounds to nearest into scaled fp8 or NF4, with fresh scales, a few MB of rows at a time. NF4 is
// bitsandbytes' on a CPU. A value that is not finite becomes NaN; in NF4, so do those that share a scale.
kernels::Matrix quantise(const WeightFormat& format, int64_t rows, int64_t cols, const RowReader& read,
                         const ScaleRule& rule = {});

// fp32 [rows, cols].
at::Tensor decode(const kernels::Matrix& matrix);

// The largest magnitude in each block of `values`.
std::vector<float> block_maxima(const WeightFormat& format, const at::Tensor& values);
// The smallest scale under `rule` that lets `grid` reach `maximum`.
float fit_scale(const Grid& grid, float maximum, const ScaleRule& rule);
// One scale per block, with double quantisation undone; a single 1 for a plain matrix.
std::vector<float> block_scales(const kernels::Matrix& matrix);
// Raises the scales of a double-quantised matrix to at least `wanted`, where that is not 0.
void raise_nested_scales(const kernels::Matrix& matrix, std::span<const float> wanted);

// Codes of values from `first` on, which is even.
void store_codes(const kernels::Matrix& matrix, int64_t first, std::span<const Grid::Code> codes);
void load_codes(const kernels::Matrix& matrix, int64_t first, std::span<Grid::Code> codes);

// Calls work(chunk, begin, end), on many threads, for consecutive ranges of a fixed, even length.
inline constexpr int64_t kChunkValues = 1 << 16;
void for_chunks(int64_t values, const std::function<void(int64_t chunk, int64_t begin, int64_t end)>& work);

}  // namespace upcast
