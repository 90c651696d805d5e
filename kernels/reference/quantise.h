// Quantising on the host, which defines the bits of a loaded base, and the pieces of it that a merge reuses.
// No result depends on the number of threads.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>

#include "kernels/quantise.h"
#include "kernels/reference/grid.h"

namespace upcast::kernels::reference {

// The constraints that a file format puts on scales.
struct ScaleRule {
  at::ScalarType dtype = at::kFloat;  // fp32, bf16 or fp16
  bool power_of_two = false;
  std::optional<float> nested_offset;       // unset: the mean of the scales, as bitsandbytes takes
  std::array<float, 2> of_matrix = {1, 1};  // NVFP4's `nested`
};

// Gives `count` rows from `first` on: contiguous fp32.
using RowReader = std::function<at::Tensor(int64_t first, int64_t count)>;

// The Quantise operation for a matrix on the host. It reads a few MB of rows at a time.
void quantise_rows(const Matrix& matrix, const RowReader& read, const ScaleRule& rule = {});

// Writes the nearest codes for `values`, a band of whole rows that starts at the matrix's flat index `first`.
// `scales` are those of the band's blocks.
void round_band(const Matrix& matrix, int64_t first, const at::Tensor& values, std::span<const float> scales);

// The largest magnitude in each block of `values`.
std::vector<float> block_maxima(const Format& format, const at::Tensor& values);
// The smallest scale that `rule` allows and under which `maximum` does not saturate `grid`.
float fit_scale(const Grid& grid, float maximum, const ScaleRule& rule);

// Packs and unpacks the codes of the elements from flat index `first` on, which must be even.
void store_codes(const Matrix& matrix, int64_t first, std::span<const Grid::Code> codes);
void load_codes(const Matrix& matrix, int64_t first, std::span<Grid::Code> codes);

// Calls work(chunk, begin, end), on many threads, for consecutive ranges of a fixed, even length.
inline constexpr int64_t kChunkValues = 1 << 16;
void for_chunks(int64_t values, const std::function<void(int64_t chunk, int64_t begin, int64_t end)>& work);

}  // namespace upcast::kernels::reference
