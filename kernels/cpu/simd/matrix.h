// Dequantising the storage formats to fp32, and rounding fp32 to them.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

constexpr hn::Rebind<hwy::float16_t, Floats> kF16;

// Converts by way of fp16, whose subnormals the hardware handles at full speed. e5m2 is fp16's upper byte. An
// e4m3fn code, with its fields one bit lower, reads as its value / 256; only its NaN needs the missing
// exponent bit set.
HWY_INLINE void decode_fp8(const uint8_t* codes, int64_t count, at::ScalarType dtype, float scale,
                           float* out) {
  const bool e4m3 = dtype == at::kFloat8_e4m3fn;
  const Vector factor = splat(e4m3 ? scale * 256 : scale);
  const hn::RebindToSigned<decltype(kU16)> shorts;
  for (int64_t i = 0; i < count; i += kLanes) {
    auto bits = hn::ShiftLeft<8>(hn::PromoteTo(shorts, load_lanes(kU8, codes + i, count - i)));
    if (e4m3) {
      bits = hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftRight<1>(bits));
      bits = hn::Or(bits, hn::And(bits + hn::Set(shorts, 0x80), hn::Set(shorts, 0x4000)));
    }
    store(hn::PromoteTo(kF32, hn::BitCast(kF16, bits)) * factor, out + i, count - i);
  }
}

void decode_scaled(const Stored& matrix, int64_t row, int64_t col, int64_t count, float* out) {
  const int64_t blocks_per_row = divide_up(matrix.stride, matrix.block_cols);
  const float* scales = static_cast<const float*>(matrix.scales) + row / matrix.block_rows * blocks_per_row;
  const uint8_t* codes = static_cast<const uint8_t*>(matrix.data) + row * matrix.stride;
  for (int64_t block = col / matrix.block_cols, end = col + count; col < end; ++block) {
    const int64_t run = std::min(end, (block + 1) * matrix.block_cols) - col;
    decode_fp8(codes + col, run, matrix.dtype, scales[block], out);
    col += run;
    out += run;
  }
}

// The values of the vector of codes that starts in the high or the low nibble of `bytes`.
template <bool kHighFirst>
HWY_INLINE Vector look_up_nibbles(const uint8_t* bytes, const float* codebook) {
  const hn::Repartition<uint64_t, Floats> wide;
  const hn::Rebind<uint32_t, decltype(wide)> narrow;
  const auto both =
      hn::PromoteTo(wide, hn::PromoteTo(narrow, hn::LoadU(hn::Rebind<uint8_t, decltype(wide)>(), bytes)));
  const auto apart = kHighFirst ? hn::Or(hn::ShiftRight<4>(both), hn::ShiftLeft<32>(both))
                                : hn::Or(both, hn::ShiftLeft<28>(both));
  const auto codes = hn::And(hn::BitCast(kI32, apart), hn::Set(kI32, 15));
  const auto lanes = hn::IndicesFromVec(kF32, hn::And(codes, hn::Set(kI32, kLanes - 1)));
  Vector values = hn::TableLookupLanes(load(codebook), lanes);
  for (int first = kLanes; first < 16; first += kLanes) {
    values = hn::IfThenElse(hn::RebindMask(kF32, codes < hn::Set(kI32, first)), values,
                            hn::TableLookupLanes(load(codebook + first), lanes));
  }
  return values;
}

void decode_nf4(const Stored& matrix, int64_t index, int64_t count, float* out) {
  static const float* const codebook = nf4_codebook().data();
  static const float* const absmax_codebook = dynamic_codebook(true).data();
  const auto* bytes = static_cast<const uint8_t*>(matrix.data);
  const auto one = [&](int64_t i) { return codebook[(bytes[i / 2] >> (i % 2 == 0 ? 4 : 0)) & 15]; };
  for (int64_t block = index / matrix.block_cols, end = index + count; index < end; ++block) {
    const float absmax = matrix.nested ? absmax_codebook[static_cast<const uint8_t*>(matrix.scales)[block]] *
                                                 matrix.nested[block / 256] +
                                             matrix.nested_offset
                                       : static_cast<const float*>(matrix.scales)[block];
    const int64_t stop = std::min(end, (block + 1) * matrix.block_cols);
    if (index % 2 != 0) *out++ = one(index++) * absmax;
    for (; index + kLanes <= stop; index += kLanes, out += kLanes) {
      store(look_up_nibbles<true>(bytes + (index >> 1), codebook) * splat(absmax), out);
    }
    while (index < stop) *out++ = one(index++) * absmax;
  }
}

HWY_INLINE float group_scale(const Stored& matrix, int64_t group) {
  switch (matrix.scale_dtype) {
    case at::kFloat8_e8m0fnu:
      return static_cast<const c10::Float8_e8m0fnu*>(matrix.scales)[group];
    case at::kFloat8_e4m3fn:
      return static_cast<float>(static_cast<const c10::Float8_e4m3fn*>(matrix.scales)[group]) *
             matrix.nested[0] / matrix.nested[1];
    case at::kBFloat16:
      return static_cast<const c10::BFloat16*>(matrix.scales)[group];
    case at::kHalf:
      return static_cast<const c10::Half*>(matrix.scales)[group];
    default:
      return static_cast<const float*>(matrix.scales)[group];
  }
}

// Groups divide the rows, so they also run evenly over the flattened matrix.
void decode_grouped(const Stored& matrix, int64_t index, int64_t count, float* out) {
  const float* const codebook = (matrix.encoding == Encoding::int4 ? kInt4Codebook : kE2m1Codebook).data();
  const auto* bytes = static_cast<const uint8_t*>(matrix.data);
  const auto one = [&](int64_t i) { return codebook[(bytes[i / 2] >> (i % 2 * 4)) & 15]; };
  for (int64_t group = index / matrix.block_cols, end = index + count; index < end; ++group) {
    const float scale = group_scale(matrix, group);
    const int64_t stop = std::min(end, (group + 1) * matrix.block_cols);
    if (index % 2 != 0) *out++ = one(index++) * scale;
    for (; index + kLanes <= stop; index += kLanes, out += kLanes)
      store(look_up_nibbles<false>(bytes + (index >> 1), codebook) * splat(scale), out);
    while (index < stop) *out++ = one(index++) * scale;
  }
}

void decode(const Stored& matrix, int64_t row, int64_t col, int64_t count, float* out) {
  const int64_t index = row * matrix.stride + col;
  if (matrix.encoding == Encoding::nf4) return decode_nf4(matrix, index, count, out);
  if (is_grouped(matrix.encoding)) return decode_grouped(matrix, index, count, out);
  if (matrix.encoding == Encoding::scaled) return decode_scaled(matrix, row, col, count, out);
  if (matrix.dtype == at::kFloat) {
    std::memcpy(out, static_cast<const float*>(matrix.data) + index, count * sizeof(float));
  } else if (matrix.dtype == at::kBFloat16) {
    const uint16_t* from = static_cast<const uint16_t*>(matrix.data) + index;
    for (int64_t i = 0; i < count; i += kLanes) store(load_bf16(from + i, count - i), out + i, count - i);
  } else if (matrix.dtype == at::kHalf) {
    const uint16_t* from = static_cast<const uint16_t*>(matrix.data) + index;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(hn::PromoteTo(kF32, load_lanes(kF16, from + i, count - i)), out + i, count - i);
    }
  } else {
    decode_fp8(static_cast<const uint8_t*>(matrix.data) + index, count, matrix.dtype, 1, out);
  }
}

// The format's unit in the last place (ULP) at `v`.
HWY_INLINE Vector spacing_at(Vector v, const FloatFormat& format) {
  return hn::Max(hn::And(v, splat(kInfinity)), splat(format.smallest_normal)) * splat(format.epsilon);
}

// Rounds by adding and subtracting a number whose fp32 ULP is the format's. An infinity becomes a NaN.
HWY_INLINE Vector round_to_fp8(Vector v, const FloatFormat& format) {
  const Vector shifter = spacing_at(v, format) * splat(0x1p23F);
  return hn::CopySign((hn::Abs(v) + shifter) - shifter, v);
}

void encode_fp8(const float* values, int64_t count, at::ScalarType dtype, uint8_t* out) {
  const FloatFormat format = float_format(dtype);
  const int dropped_bits = dtype == at::kFloat8_e5m2 ? 21 : 20;
  // Takes the smallest normal number to the exponent field 1.
  const int32_t rebias = std::bit_cast<int32_t>(format.smallest_normal) - (1 << 23);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector value = round_to_fp8(load(values + i, count - i), format);
    const Vector magnitude = hn::Abs(value);
    auto code = hn::ShiftRightSame(hn::BitCast(kI32, magnitude) - hn::Set(kI32, rebias), dropped_bits);
    code = hn::IfThenElse(
        hn::RebindMask(kI32, magnitude < splat(format.smallest_normal)),
        hn::ConvertTo(kI32, magnitude * splat(1 / (format.smallest_normal * format.epsilon))), code);
    code = hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(value)), hn::Set(kI32, 0x7F), code);
    const auto sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kI32, value)), hn::Set(kI32, 0x80));
    store_lanes(hn::DemoteTo(kU8, hn::Or(code, sign)), kU8, out + i, count - i);
  }
}

void encode(const float* values, int64_t count, at::ScalarType dtype, void* out) {
  auto* halves = static_cast<uint16_t*>(out);
  if (dtype == at::kFloat) {
    std::memcpy(out, values, count * sizeof(float));
  } else if (dtype == at::kBFloat16) {
    for (int64_t i = 0; i < count; i += kLanes)
      store_bf16(load(values + i, count - i), halves + i, count - i);
  } else if (dtype == at::kHalf) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store_lanes(hn::DemoteTo(kF16, load(values + i, count - i)), kF16, halves + i, count - i);
    }
  } else {
    encode_fp8(values, count, dtype, static_cast<uint8_t*>(out));
  }
}

void round_scaled(float* values, int64_t count, at::ScalarType dtype, const float* scales,
                  int64_t scale_step) {
  const FloatFormat format = float_format(dtype);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector scale = scale_step == 0 ? splat(*scales) : load(scales + i, count - i);
    Vector v = load(values + i, count - i) * scale;
    if (dtype == at::kBFloat16) {
      v = from_bits(hn::And(bf16_bits(v), hn::Set(kU32, 0xFFFF0000)));
    } else if (dtype == at::kHalf) {
      v = hn::PromoteTo(kF32, hn::DemoteTo(kF16, v));
    } else {
      v = round_to_fp8(v, format);
    }
    // The reciprocal of a power of two has the opposite exponent.
    store(v * from_bits(hn::Set(kU32, 254U << 23) - bits_of(scale)), values + i, count - i);
  }
}

void add_clamp(float* values, const float* delta, int64_t count, const Rounding& rounding,
               int64_t first_index) {
  const FloatFormat format = float_format(rounding.dtype);
  const bool stochastic = rounding.stochastic_key && rounding.dtype != at::kFloat;
  float units[kUnitBatch] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Vector v = load(values + i, count - i);
    if (delta) v = v + load(delta + i, count - i);
    Vector magnitude = hn::IfThenElse(hn::Abs(v) > splat(format.largest), splat(format.largest), hn::Abs(v));
    if (stochastic) {
      if (i % kUnitBatch == 0) {
        draw_units(*rounding.stochastic_key, first_index + i, std::min(kUnitBatch, count - i), units);
      }
      const Vector spacing = spacing_at(magnitude, format);
      const Vector steps = magnitude / spacing;
      const Vector whole = hn::Floor(steps);
      magnitude =
          (whole + hn::IfThenElseZero(load(units + i % kUnitBatch) < steps - whole, splat(1))) * spacing;
    }
    store(hn::CopySign(magnitude, v), values + i, count - i);
  }
}

// As integers, magnitudes are ordered like the numbers, with NaN above infinity.
HWY_INLINE Vector larger_magnitude(Vector magnitude, Vector v) {
  return hn::BitCast(kF32, hn::Max(hn::BitCast(kI32, magnitude), hn::BitCast(kI32, hn::Abs(v))));
}

float largest_magnitude(const float* values, int64_t count) {
  Vector largest = zeros();
  for (int64_t i = 0; i < count; i += kLanes)
    largest = larger_magnitude(largest, load(values + i, count - i));
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, hn::BitCast(kI32, largest))));
}

void raise_largest(const float* values, int64_t count, float* largest) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(larger_magnitude(load(largest + i, count - i), load(values + i, count - i)), largest + i,
          count - i);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
