// Loads and stores of fp32 and bf16 rows. `count` is what is left of the row. A tail shorter than a vector is
// masked or buffered, so it takes the same arithmetic as the rest.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Bits = hn::Vec<hn::RebindToUnsigned<Floats>>;

constexpr Floats kF32;
constexpr hn::RebindToUnsigned<Floats> kU32;
constexpr hn::RebindToSigned<Floats> kI32;
constexpr hn::Rebind<uint16_t, Floats> kU16;
constexpr hn::Rebind<uint8_t, Floats> kU8;
constexpr int64_t kLanes = hn::MaxLanes(kF32);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) {
  return hn::Set(kF32, value);
}
HWY_INLINE Vector zeros() {
  return hn::Zero(kF32);
}
HWY_INLINE Bits bits_of(Vector v) {
  return hn::BitCast(kU32, v);
}
HWY_INLINE Vector from_bits(Bits bits) {
  return hn::BitCast(kF32, bits);
}
HWY_INLINE float total(Vector v) {
  return hn::GetLane(hn::SumOfLanes(kF32, v));
}

// `v` in the first `count` lanes.
HWY_INLINE Vector first_lanes(Vector v, int64_t count, Vector otherwise) {
  return HWY_LIKELY(count >= kLanes) ? v : hn::IfThenElse(hn::FirstN(kF32, count), v, otherwise);
}

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_lanes(Tag tag, const void* from, int64_t count) {
  using Lane = hn::TFromD<Tag>;
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(tag, static_cast<const Lane*>(from));
#if HWY_TARGET == HWY_AVX3
  if constexpr (std::is_arithmetic_v<Lane>) {
    return hn::MaskedLoad(hn::FirstN(tag, count), tag, static_cast<const Lane*>(from));
  }
#endif
  Lane buffer[kLanes] = {};
  std::memcpy(static_cast<void*>(buffer), from, count * sizeof(Lane));
  return hn::LoadU(tag, buffer);
}

template <class Tag>
HWY_INLINE void store_lanes(hn::Vec<Tag> v, Tag tag, void* to, int64_t count) {
  using Lane = hn::TFromD<Tag>;
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(v, tag, static_cast<Lane*>(to));
#if HWY_TARGET == HWY_AVX3
  if constexpr (std::is_arithmetic_v<Lane>) {
    return hn::BlendedStore(v, hn::FirstN(tag, count), tag, static_cast<Lane*>(to));
  }
#endif
  Lane buffer[kLanes];
  hn::StoreU(v, tag, buffer);
  std::memcpy(to, buffer, count * sizeof(Lane));
}

// The upper halves hold `v` rounded to the nearest bf16, ties to even.
HWY_INLINE Bits bf16_bits(Vector v) {
  const Bits bits = bits_of(v);
  const Bits rounded = bits + hn::Set(kU32, 0x7FFF) + hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  return hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(v)), hn::Set(kU32, 0x7FC00000), rounded);
}

HWY_INLINE Vector load(const float* from, int64_t count = kLanes) {
  return load_lanes(kF32, from, count);
}

HWY_INLINE void store(Vector v, float* to, int64_t count = kLanes) {
  store_lanes(v, kF32, to, count);
}

HWY_INLINE Vector load_bf16(const void* from, int64_t count = kLanes) {
  return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kU32, load_lanes(kU16, from, count))));
}

HWY_INLINE void store_bf16(Vector v, void* to, int64_t count = kLanes) {
  store_lanes(hn::TruncateTo(kU16, hn::ShiftRight<16>(bf16_bits(v))), kU16, to, count);
}

// The branch on the dtype is always predicted, and spares a template for each combination of dtypes.
HWY_INLINE Vector load(Rows row, int64_t col, int64_t count) {
  return row.bf16 ? load_bf16(static_cast<const uint16_t*>(row.data) + col, count)
                  : load(static_cast<const float*>(row.data) + col, count);
}

HWY_INLINE void store(Vector v, Rows row, int64_t col, int64_t count) {
  if (row.bf16) return store_bf16(v, static_cast<uint16_t*>(row.data) + col, count);
  store(v, static_cast<float*>(row.data) + col, count);
}

// Prefetches the next row. Loops with much arithmetic per load keep too few loads in flight without it.
HWY_INLINE void prefetch_below(Rows row, int64_t col) {
  prefetch(row.data, (row.stride + col) * row.element_bytes());
}

// random_unit(key, first + i) for i below `count`, rounded up to a vector. The compiler vectorises this where
// there is a 64-bit multiplication, which Highway 1.0 does not offer.
constexpr int64_t kUnitBatch = 256;
HWY_NOINLINE void draw_units(uint64_t key, int64_t first, int64_t count, float* units) {
  const int64_t whole = round_up(count, kLanes);
  for (int64_t i = 0; i < whole; ++i) units[i] = random_unit(key, first + i);
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
