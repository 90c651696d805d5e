#include "src/base/quantise.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <limits>
#include <numeric>

#include "kernels/codebooks.h"
#include "kernels/kernels.h"

namespace upcast {
namespace {

using kernels::Encoding;

constexpr int64_t kBandValues = 1 << 20;

int64_t align_16(int64_t bytes) {
  return divide_up(bytes, 16) * 16;
}

// A layer of experts needs over a thousand views, so they skip the dispatcher.
at::Tensor view_as(const at::Tensor& bytes, int64_t offset, at::ScalarType dtype, at::IntArrayRef shape) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(bytes.storage()),
                                                       bytes.key_set(), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_storage_offset((bytes.storage_offset() + offset) / view.element_size());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return view;
}

uint8_t nearest_dynamic_code(float x) {
  const auto& codebook = kernels::dynamic_codebook(true);
  int code = 0;
  for (int step = 128; step > 0; step /= 2) {
    if ((codebook[code + step - 1] + codebook[code + step]) / 2 < x) code += step;
  }
  return code;
}

// bitsandbytes on a CPU looks the code up in a table of 65536 evenly spaced points.
uint8_t tabled_dynamic_code(float x) {
  const float point = std::floor((std::clamp(x, -1.0F, 1.0F) + 1) * 0.5F * 65535 + 0.5F);
  return nearest_dynamic_code(-1 + 2 * point / 65535);
}

void store_nested_scales(const kernels::Matrix& matrix, std::span<const float> scales,
                         const ScaleRule& rule) {
  const auto blocks = static_cast<int64_t>(scales.size());
  const float offset =
      rule.nested_offset.value_or(std::accumulate(scales.begin(), scales.end(), 0.0) / blocks);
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
      codes[block] = reach > 0 ? tabled_dynamic_code((scales[block] - offset) * (1 / reach)) : 0;
    }
  }
}

// Rounds `values`, which are the matrix's own from value `first` on.
void round_band(const kernels::Matrix& matrix, int64_t first, const at::Tensor& values,
                std::span<const float> scales) {
  const WeightFormat format = WeightFormat::of(matrix);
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

}  // namespace

PackedSizes::PackedSizes(const WeightFormat& format, int64_t rows, int64_t cols) {
  const int64_t values = rows * cols;
  total = data = format.encoding == Encoding::nf4
                     ? divide_up(values, 2)
                     : values * static_cast<int64_t>(at::elementSize(format.dtype));
  if (format.encoding == Encoding::plain) return;
  const int64_t blocks = Blocks(format, rows, cols).count();
  scales_at = align_16(data);
  total = scales_at + blocks * (format.nested ? 1 : 4);
  if (!format.nested) return;
  nested_at = align_16(total);
  total = nested_at + (divide_up(blocks, kNestedBlock) + 1) * 4;
}

kernels::Matrix view_matrix(const WeightFormat& format, int64_t rows, int64_t cols, const at::Tensor& bytes,
                            int64_t offset) {
  const PackedSizes sizes(format, rows, cols);
  TORCH_CHECK(offset + sizes.total <= bytes.numel(), "a matrix lies outside its buffer");
  kernels::Matrix matrix{.encoding = format.encoding,
                         .rows = rows,
                         .cols = cols,
                         .block_rows = format.block_rows,
                         .block_cols = format.block_cols};
  const Blocks blocks(format, rows, cols);
  if (format.encoding == Encoding::nf4) {
    matrix.data = view_as(bytes, offset, at::kByte, {sizes.data});
    matrix.scales =
        view_as(bytes, offset + sizes.scales_at, format.nested ? at::kByte : at::kFloat, {blocks.count()});
    if (format.nested) {
      matrix.nested =
          view_as(bytes, offset + sizes.nested_at, at::kFloat, {(sizes.total - sizes.nested_at) / 4});
    }
    return matrix;
  }
  matrix.data = view_as(bytes, offset, format.dtype, {rows, cols});
  if (format.encoding == Encoding::scaled) {
    matrix.scales = view_as(bytes, offset + sizes.scales_at, at::kFloat, {blocks.down(), blocks.across()});
  }
  return matrix;
}

kernels::Matrix new_matrix(const WeightFormat& format, int64_t rows, int64_t cols) {
  return view_matrix(format, rows, cols, at::zeros({PackedSizes(format, rows, cols).total}, at::kByte), 0);
}

std::span<const std::byte> packed_bytes(const kernels::Matrix& matrix) {
  return {static_cast<const std::byte*>(matrix.data.const_data_ptr()), matrix.data.storage().nbytes()};
}

kernels::Matrix quantise(const WeightFormat& format, int64_t rows, int64_t cols, const RowReader& read,
                         const ScaleRule& rule) {
  const kernels::Matrix matrix = new_matrix(format, rows, cols);
  const Grid grid(format);
  const bool nf4 = format.encoding == Encoding::nf4;
  const int64_t whole_blocks =
      nf4 ? format.block_cols : format.block_rows * 2;  // and an even number of values
  const int64_t band_rows = divide_up(divide_up(kBandValues, cols), whole_blocks) * whole_blocks;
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
  if (format.nested) {
    store_nested_scales(matrix, scales, rule);
  } else {
    std::ranges::copy(scales, matrix.scales.data_ptr<float>());
  }
  return matrix;
}

at::Tensor decode(const kernels::Matrix& matrix) {
  if (matrix.encoding == Encoding::plain) return matrix.data.to(at::kFloat);
  at::Tensor values = at::empty({matrix.rows, matrix.cols}, at::kFloat);
  kernels::cpu_kernels().widen(matrix, values);
  return values;
}

std::vector<float> block_maxima(const WeightFormat& format, const at::Tensor& values) {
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

std::vector<float> block_scales(const kernels::Matrix& matrix) {
  if (matrix.encoding == Encoding::plain) return {1};
  const int64_t blocks = matrix.scales.numel();
  if (!matrix.nested.defined()) {
    return {matrix.scales.const_data_ptr<float>(), matrix.scales.const_data_ptr<float>() + blocks};
  }
  const auto& codebook = kernels::dynamic_codebook(true);
  const auto* codes = matrix.scales.const_data_ptr<uint8_t>();
  const auto* nested = matrix.nested.const_data_ptr<float>();
  const float offset = nested[matrix.nested.numel() - 1];
  std::vector<float> scales(blocks);
  for (int64_t block = 0; block < blocks; ++block) {
    scales[block] = codebook[codes[block]] * nested[block / kNestedBlock] + offset;
  }
  return scales;
}

void raise_nested_scales(const kernels::Matrix& matrix, std::span<const float> wanted) {
  const auto& codebook = kernels::dynamic_codebook(true);
  const std::vector<float> old = block_scales(matrix);
  auto* codes = matrix.scales.data_ptr<uint8_t>();
  auto* nested = matrix.nested.data_ptr<float>();
  const float offset = nested[matrix.nested.numel() - 1];
  for (size_t first = 0; first < wanted.size(); first += kNestedBlock) {
    const size_t end = std::min<size_t>(wanted.size(), first + kNestedBlock);
    float& reach = nested[first / kNestedBlock];
    const float needed = std::ranges::max(wanted.subspan(first, end - first)) - offset;
    const bool widened = needed > reach;
    if (widened) reach = needed;
    for (size_t block = first; block < end; ++block) {
      if (widened) codes[block] = nearest_dynamic_code((old[block] - offset) / reach);
      if (wanted[block] == 0) continue;
      while (codes[block] < 255 && codebook[codes[block]] * reach + offset < wanted[block]) ++codes[block];
    }
  }
}

void store_codes(const kernels::Matrix& matrix, int64_t first, std::span<const Grid::Code> codes) {
  void* data = matrix.data.data_ptr();
  if (matrix.encoding == Encoding::nf4) {
    constexpr Grid::Code kZero = 7;
    uint8_t* out = static_cast<uint8_t*>(data) + first / 2;
    for (size_t n = 0; n < codes.size(); n += 2) {
      out[n / 2] = codes[n] << 4 | (n + 1 < codes.size() ? codes[n + 1] : kZero);
    }
  } else if (matrix.data.element_size() == 1) {
    std::ranges::copy(codes, static_cast<uint8_t*>(data) + first);
  } else {
    std::ranges::copy(codes, static_cast<uint16_t*>(data) + first);
  }
}

void load_codes(const kernels::Matrix& matrix, int64_t first, std::span<Grid::Code> codes) {
  const void* data = matrix.data.const_data_ptr();
  if (matrix.encoding == Encoding::nf4) {
    const uint8_t* in = static_cast<const uint8_t*>(data) + first / 2;
    for (size_t n = 0; n < codes.size(); ++n) codes[n] = n % 2 == 0 ? in[n / 2] >> 4 : in[n / 2] & 15;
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

}  // namespace upcast
