#include "kernels/reference/quantise.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>

#include <limits>
#include <numeric>

#include "kernels/codebook_search.h"
#include "kernels/codebooks.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

constexpr int64_t kBandValues = 1 << 20;

Format format_of(const Matrix& matrix) {
  return {matrix.encoding, matrix.data.scalar_type(), matrix.block_rows, matrix.block_cols};
}

void store_nested_scales(const Matrix& matrix, std::span<const float> scales, const ScaleRule& rule) {
  const auto blocks = static_cast<int64_t>(scales.size());
  const float offset =
      rule.nested_offset.value_or(std::accumulate(scales.begin(), scales.end(), 0.0) / blocks);
  const float* codebook = dynamic_codebook(true).data();
  auto* codes = matrix.scales.data_ptr<uint8_t>();
  auto* nested = matrix.nested.data_ptr<float>();
  nested[matrix.nested.numel() - 1] = offset;
  for (int64_t first = 0; first < blocks; first += kNestedBlock) {
    const int64_t end = std::min(blocks, first + kNestedBlock);
    float reach = 0;
    for (int64_t block = first; block < end; ++block) {
      const float distance = std::abs(scales[block] - offset);
      if (distance > reach || std::isnan(distance)) reach = distance;
    }
    nested[first / kNestedBlock] = reach;
    for (int64_t block = first; block < end; ++block) {
      codes[block] = reach > 0 ? tabled_dynamic_code(codebook, (scales[block] - offset) * (1 / reach)) : 0;
    }
  }
}

}  // namespace

void round_band(const Matrix& matrix, int64_t first, const at::Tensor& values,
                std::span<const float> scales) {
  const Format format = format_of(matrix);
  const Grid grid(format);
  const Blocks blocks(format, values.size(0), values.size(1));
  const float* in = values.const_data_ptr<float>();
  for_chunks(values.numel(), [&](int64_t, int64_t chunk_begin, int64_t chunk_end) {
    std::vector<Grid::Code> codes(chunk_end - chunk_begin);
    blocks.for_runs_between(chunk_begin, chunk_end, [&](int64_t block, int64_t begin, int64_t end) {
      const float scale = std::max(scales[block], 1e-38F);
      // bitsandbytes multiplies by the inverse, except in a short last block. The two differ at ties.
      const bool multiply = format.encoding == Encoding::nf4 && end - begin == format.block_cols;
      const float inverse = 1 / scale;
      for (int64_t n = begin; n < end; ++n) {
        codes[n - chunk_begin] = grid.nearest(multiply ? in[n] * inverse : in[n] / scale);
      }
    });
    store_codes(matrix, first + chunk_begin, codes);
  });
}

void quantise_rows(const Matrix& matrix, const RowReader& read, const ScaleRule& rule) {
  const Format format = format_of(matrix);
  const int64_t rows = matrix.rows;
  const int64_t cols = matrix.cols;
  const Grid grid(format);
  const bool nf4 = format.encoding == Encoding::nf4;
  // A multiple of this many rows holds whole blocks, and an even number of values.
  const int64_t whole_blocks = nf4 ? format.block_cols : format.block_rows * 2;
  const int64_t band_rows = round_up(divide_up(kBandValues, cols), whole_blocks);
  std::vector<float> scales;
  for (int64_t first = 0; first < rows; first += band_rows) {
    const at::Tensor band = read(first, std::min(band_rows, rows - first));
    std::vector<float> band_scales = block_maxima(format, band);
    if (!nf4) {
      for (float& scale : band_scales) scale = fit_scale(grid, scale, rule);
    }
    round_band(matrix, first * cols, band, band_scales);
    scales.insert(scales.end(), band_scales.begin(), band_scales.end());
  }
  if (matrix.nested.defined()) {
    store_nested_scales(matrix, scales, rule);
  } else {
    std::ranges::copy(scales, matrix.scales.data_ptr<float>());
  }
}

void quantise(const Matrix& out, const at::Tensor& values) {
  constexpr std::array kTensors{&Matrix::data, &Matrix::scales, &Matrix::nested};
  Matrix on_host = out;
  for (const auto tensor : kTensors) {
    if ((out.*tensor).defined()) on_host.*tensor = at::empty_like(out.*tensor, at::kCPU);
  }
  quantise_rows(on_host, [&](int64_t first, int64_t count) {
    return values.narrow(0, first, count).cpu().to(at::kFloat);
  });
  for (const auto tensor : kTensors) {
    if ((out.*tensor).defined()) (out.*tensor).copy_(on_host.*tensor);
  }
}

std::vector<float> block_maxima(const Format& format, const at::Tensor& values) {
  const Blocks blocks(format, values.size(0), values.size(1));
  const float* in = values.const_data_ptr<float>();
  std::vector<float> maxima(blocks.count());
  at::parallel_for(0, blocks.count(), 16, [&](int64_t first, int64_t last) {
    for (int64_t block = first; block < last; ++block) {
      float maximum = 0;
      bool finite = true;
      blocks.for_runs_of(block, [&](int64_t, int64_t begin, int64_t end) {
        for (int64_t n = begin; n < end; ++n) {
          if (std::isfinite(in[n])) {
            maximum = std::max(maximum, std::abs(in[n]));
          } else {
            finite = false;
          }
        }
      });
      maxima[block] = finite || format.encoding != Encoding::nf4 ? maximum : std::nanf("");
    }
  });
  return maxima;
}

float fit_scale(const Grid& grid, float maximum, const ScaleRule& rule) {
  if (maximum == 0) return 1;
  const float scale = std::max(maximum / grid.largest(), std::numeric_limits<float>::min());
  if (rule.power_of_two) {
    const float below = std::ldexp(1.0F, std::ilogb(scale));
    return below == scale ? below : 2 * below;
  }
  if (rule.dtype == at::kFloat) return scale;
  const Grid held({.dtype = rule.dtype});
  const auto [below, above] = held.around(scale);
  return held.value(held.value(below) == scale ? below : above);
}

void store_codes(const Matrix& matrix, int64_t first, std::span<const Grid::Code> codes) {
  void* data = matrix.data.data_ptr();
  if (matrix.encoding == Encoding::nf4) {
    constexpr Grid::Code kZero = 7;
    uint8_t* out = static_cast<uint8_t*>(data) + first / 2;
    for (size_t n = 0; n < codes.size(); n += 2) {
      out[n / 2] = codes[n] << 4 | (n + 1 < codes.size() ? codes[n + 1] : kZero);
    }
  } else if (is_grouped(matrix.encoding)) {
    uint8_t* out = static_cast<uint8_t*>(data) + first / 2;
    for (size_t n = 0; n < codes.size(); n += 2) out[n / 2] = codes[n] | codes[n + 1] << 4;
  } else if (matrix.data.element_size() == 1) {
    std::ranges::copy(codes, static_cast<uint8_t*>(data) + first);
  } else {
    std::ranges::copy(codes, static_cast<uint16_t*>(data) + first);
  }
}

void load_codes(const Matrix& matrix, int64_t first, std::span<Grid::Code> codes) {
  const void* data = matrix.data.const_data_ptr();
  if (matrix.encoding == Encoding::nf4 || is_grouped(matrix.encoding)) {
    const uint8_t* in = static_cast<const uint8_t*>(data) + first / 2;
    const size_t high = matrix.encoding == Encoding::nf4 ? 0 : 1;
    for (size_t n = 0; n < codes.size(); ++n) codes[n] = n % 2 == high ? in[n / 2] >> 4 : in[n / 2] & 15;
  } else if (matrix.data.element_size() == 1) {
    std::copy_n(static_cast<const uint8_t*>(data) + first, codes.size(), codes.begin());
  } else {
    std::copy_n(static_cast<const uint16_t*>(data) + first, codes.size(), codes.begin());
  }
}

void for_chunks(int64_t values, const std::function<void(int64_t, int64_t, int64_t)>& work) {
  at::parallel_for(0, divide_up(values, kChunkValues), 1, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      work(chunk, chunk * kChunkValues, std::min(values, (chunk + 1) * kChunkValues));
    }
  });
}

}  // namespace upcast::kernels::reference
