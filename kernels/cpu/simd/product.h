// The GEMM micro-kernel, and the packing loops that lay operands out for it.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

// Three quarters of the registers are accumulators. The rest hold a row of b and one broadcast word of a.
constexpr int kTileRows = HWY_TARGET == HWY_AVX2 ? 4 : 8;
constexpr int kTileVectors = 3;
constexpr int64_t kPanelCols = kTileVectors * kLanes;

// Highway 1.0 has no target with AVX512-BF16, so its two instructions are named directly.
template <bool kPairs>
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

template <bool kPairs>
HWY_INLINE void store_narrow(Vector sum, char* to, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kPairs) {
    auto narrow = hn::Zero(kU16);
    asm("vcvtneps2bf16 %1, %0" : "=v"(narrow.raw) : "v"(sum.raw));
    return store_lanes(narrow, kU16, to, count);
  }
#endif
  store_bf16(sum, to, count);
}

HWY_INLINE Vector broadcast_word(const char* from) {
  float word = 0;
  std::memcpy(&word, from, sizeof word);
  return splat(word);
}

template <bool kPairs>
HWY_INLINE void finish(Vector sum, Vector alpha, Rows addend, Rows out, int64_t col, int64_t count) {
  const Vector result = hn::MulAdd(sum, alpha, addend.data ? load(addend, col, count) : zeros());
  if (out.bf16) return store_narrow<kPairs>(result, out.bytes() + 2 * col, count);
  store(result, out, col, count);
}

// The epilogue of a full tile. When k is as small as a LoRA rank it is a large part of the work, so each
// common case has branch-free code of its own.
template <bool kPairs, int kVectors, bool kAdd, bool kBf16>
HWY_INLINE void finish_whole(const Vector (&sums)[kTileRows][kVectors], Vector alpha, Rows addend, Rows out) {
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    const Rows from{addend.bytes() + (kAdd ? r * addend.stride * (kBf16 ? 2 : 4) : 0), 0, kBf16};
    const Rows to{out.bytes() + r * out.stride * (kBf16 ? 2 : 4), 0, kBf16};
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      const Vector result = hn::MulAdd(sums[r][v], alpha, kAdd ? load(from, v * kLanes, kLanes) : zeros());
      if constexpr (kBf16) {
        store_narrow<kPairs>(result, to.bytes() + 2 * v * kLanes, kLanes);
      } else {
        store(result, to, v * kLanes, kLanes);
      }
    }
  }
}

template <bool kPairs>
HWY_NOINLINE void finish_any(const float* sums, int64_t rows, int64_t cols, float alpha, Rows addend,
                             Rows out) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; c += kLanes) {
      finish<kPairs>(load(sums + r * kPanelCols + c), splat(alpha), addend.at(r), out.at(r), c, cols - c);
    }
  }
}

HWY_INLINE void prefetch_tile_below(Rows tile, int64_t cols) {
  for (int64_t r = kTileRows; r < 2 * kTileRows; ++r) {
    for (int64_t i = 0; i < cols * tile.element_bytes(); i += kCacheLine)
      prefetch(tile.data, r * tile.stride_bytes() + i);
  }
}

template <bool kPairs, int kVectors>
HWY_NOINLINE void multiply_tile(const BlockProduct& p, int64_t row, int64_t col, const char* b) {
  const int64_t rows = std::min<int64_t>(kTileRows, p.rows - row);
  const int64_t cols = std::min(kPanelCols, p.cols - col);
  const Rows out = p.out.at(row, col);
  const Rows addend = p.addend.at(row, col);

  Vector sums[kTileRows][kVectors];
  const char* a[kTileRows];
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    // Rows beyond the block repeat its last one, and are not stored.
    a[r] = static_cast<const char*>(p.a) + (row + std::min<int64_t>(r, rows - 1)) * p.a_row_stride;
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) sums[r][v] = zeros();
  }

  if (p.cold) {
    prefetch_tile_below(out, cols);
    if (addend.data && addend.data != out.data) prefetch_tile_below(addend, cols);
  }

  const int64_t a_step = p.a_depth_stride;
  const int64_t b_step = p.b_depth_stride;
  const int64_t next_strip = p.cold && col == 0 ? kTileRows * p.a_row_stride : 0;
  int64_t offset = 0;
  for (int64_t done = 0; done < p.depth; done += kCacheLine / 4) {
    if (next_strip != 0) {
#pragma GCC unroll 8
      for (const char* start : a) prefetch(start, next_strip + offset);
    }
    for (int64_t left = std::min(kCacheLine / 4, p.depth - done); left > 0;
         --left, offset += a_step, b += b_step) {
      Vector b_row[kVectors];
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) b_row[v] = load(reinterpret_cast<const float*>(b) + v * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        const Vector word = broadcast_word(a[r] + offset);
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<kPairs>(word, b_row[v], sums[r][v]);
      }
    }
  }

  const Vector alpha = splat(p.alpha);
  if (rows == kTileRows && cols == kVectors * kLanes) {
    if (!addend.data && !out.bf16)
      return finish_whole<kPairs, kVectors, false, false>(sums, alpha, addend, out);
    if (!addend.data) return finish_whole<kPairs, kVectors, false, true>(sums, alpha, addend, out);
    if (!out.bf16) return finish_whole<kPairs, kVectors, true, false>(sums, alpha, addend, out);
    if (addend.bf16) return finish_whole<kPairs, kVectors, true, true>(sums, alpha, addend, out);
  }
  HWY_ALIGN float spilled[kTileRows * kPanelCols];
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) store(sums[r][v], spilled + r * kPanelCols + v * kLanes);
  }
  finish_any<kPairs>(spilled, rows, cols, p.alpha, addend, out);
}

// A strip of a stays in L1 while the panels of b are read from L2.
template <bool kPairs>
void multiply_tiles(const BlockProduct& p) {
  for (int64_t row = 0; row < p.rows; row += kTileRows) {
    const char* b = static_cast<const char*>(p.b);
    for (int64_t col = 0; col < p.cols; col += kPanelCols, b += p.b_panel_stride) {
      const int64_t left = p.cols - col;
      if (left > 2 * kLanes) {
        multiply_tile<kPairs, 3>(p, row, col, b);
      } else if (left > kLanes) {
        multiply_tile<kPairs, 2>(p, row, col, b);
      } else {
        multiply_tile<kPairs, 1>(p, row, col, b);
      }
    }
  }
}

constexpr bool kHasPairs = HWY_TARGET == HWY_AVX3;

void multiply(const BlockProduct& product) {
  return product.pairs ? multiply_tiles<kHasPairs>(product) : multiply_tiles<false>(product);
}

void narrow(const float* values, int64_t count, void* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_narrow<kHasPairs>(load(values + i, count - i), static_cast<char*>(out) + 2 * i, count - i);
  }
}

template <bool kPairs>
HWY_NOINLINE double saturate_with(int64_t rounds) {
  constexpr int kSums = kTileRows * kTileVectors;
  // Not a constant, and with many bits set, because the clock rate depends on the power drawn.
  volatile float seed = 0.7321F;
  const Vector a = hn::Iota(kF32, seed) * splat(1e-3F);
  const Vector b = splat(seed);
  Vector sums[kSums];
#pragma GCC unroll 24
  for (Vector& sum : sums) sum = splat(seed);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = multiply_add<kPairs>(a, b, sum);
  }
#pragma GCC unroll 24
  for (const Vector& sum : sums) seed = hn::GetLane(sum);
  return static_cast<double>(rounds) * kSums * kLanes * (kPairs ? 4 : 2);
}

double saturate(int64_t rounds, bool pairs) {
  return pairs ? saturate_with<kHasPairs>(rounds) : saturate_with<false>(rounds);
}

// Block b of the result holds the four words at lines[4 * b] + offset.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const char* const* lines, int64_t offset) {
  constexpr size_t kCount = hn::MaxLanes(Tag());
  if constexpr (kCount == 4) {
    return hn::LoadU(tag, reinterpret_cast<const uint32_t*>(*lines + offset));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, lines + kCount / 2, offset), load_blocks(half, lines, offset));
  }
}

// The loads put each line in its 128-bit block, which leaves only 4 x 4 transpositions within blocks.
void transpose(const Rows& in, int64_t lines, int64_t words, float* out, int64_t out_stride) {
  const hn::Repartition<uint64_t, Floats> halves;
  for (int64_t first = 0; first < lines; first += kLanes, out += kLanes) {
    const char* from[kLanes];
    for (int64_t l = 0; l < kLanes; ++l) from[l] = in.at(std::min(first + l, lines - 1)).bytes();
    int64_t w = 0;
    for (; w + 4 <= words; w += 4) {
      const Bits l0 = load_blocks(kU32, from, 4 * w);
      const Bits l1 = load_blocks(kU32, from + 1, 4 * w);
      const Bits l2 = load_blocks(kU32, from + 2, 4 * w);
      const Bits l3 = load_blocks(kU32, from + 3, 4 * w);
      const auto early01 = hn::BitCast(halves, hn::InterleaveLower(kU32, l0, l1));
      const auto early23 = hn::BitCast(halves, hn::InterleaveLower(kU32, l2, l3));
      const auto late01 = hn::BitCast(halves, hn::InterleaveUpper(kU32, l0, l1));
      const auto late23 = hn::BitCast(halves, hn::InterleaveUpper(kU32, l2, l3));
      store(hn::BitCast(kF32, hn::InterleaveLower(halves, early01, early23)), out + w * out_stride);
      store(hn::BitCast(kF32, hn::InterleaveUpper(halves, early01, early23)), out + (w + 1) * out_stride);
      store(hn::BitCast(kF32, hn::InterleaveLower(halves, late01, late23)), out + (w + 2) * out_stride);
      store(hn::BitCast(kF32, hn::InterleaveUpper(halves, late01, late23)), out + (w + 3) * out_stride);
    }
    for (; w < words; ++w) {
      for (int64_t l = 0; l < kLanes; ++l) std::memcpy(out + w * out_stride + l, from[l] + 4 * w, 4);
    }
  }
}

// A few rows at a time, so that each panel is written in runs while the next rows are on their way.
template <bool kBf16, bool kPairs>
void spread_as(const Rows in, int64_t rows, int64_t count, float* out, int64_t width, int64_t panel_stride) {
  constexpr int64_t kBand = 8;
  constexpr int64_t kStep = kPairs ? 2 : 1;
  constexpr int64_t kBytes = kBf16 ? 2 : 4;
  const int64_t stride = in.stride * kBytes;
  for (int64_t band = 0; band < rows; band += kBand) {
    const int64_t band_rows = std::min(kBand, rows - band);
    float* panel = out + band / kStep * width;
    for (int64_t start = 0; start < count; start += width, panel += panel_stride) {
      for (int64_t i = start, end = std::min(count, start + width); i < end; i += kLanes) {
        char* from = in.bytes() + band * stride + i * kBytes;
        float* to = panel + (i - start);
        for (int64_t r = 0; r < band_rows; r += kStep, from += kStep * stride, to += width) {
          prefetch(from, 2 * kBand * stride);
          Bits words = bits_of(load(Rows{from, 0, kBf16}, 0, count - i));
          if constexpr (kPairs) {
            prefetch(from, (2 * kBand + 1) * stride);
            words = hn::ShiftRight<16>(words);
            if (r + 1 < band_rows) words = hn::Or(words, bits_of(load_bf16(from + stride, count - i)));
          }
          store(from_bits(words), to);
        }
      }
    }
  }
}

void spread(Rows in, int64_t rows, int64_t count, bool pairs, float* out, int64_t width,
            int64_t panel_stride) {
  if (pairs) return spread_as<true, kHasPairs>(in, rows, count, out, width, panel_stride);
  if (in.bf16) return spread_as<true, false>(in, rows, count, out, width, panel_stride);
  spread_as<false, false>(in, rows, count, out, width, panel_stride);
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
