// Highway compiles this file once per instruction set, and with it the files under simd/, which therefore
// have no include guards. The baseline target that it insists on is left empty.
#include "kernels/cpu/simd.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/codebooks.h"
#include "kernels/random.h"

#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET & (HWY_AVX3 | HWY_AVX2 | HWY_NEON)
HWY_BEFORE_NAMESPACE();
// In order of dependence.
// clang-format off
#include "kernels/cpu/simd/vector.h"
#include "kernels/cpu/simd/functions.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/convert.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/scores.h"
// clang-format on

namespace upcast::kernels::cpu::HWY_NAMESPACE {

constexpr Simd table(const char* name, bool pairs = false) {
  return {.name = name,
          .lanes = kLanes,
          .tile_rows = kTileRows,
          .panel_cols = kPanelCols,
          .pairs = pairs,
          .multiply = multiply,
          .transpose = transpose,
          .spread = spread,
          .narrow = narrow,
          .saturate = saturate,
          .decode = decode,
          .encode = encode,
          .round_scaled = round_scaled,
          .add_clamp = add_clamp,
          .largest = largest_magnitude,
          .raise_largest = raise_largest,
          .norm_forward = norm_forward,
          .norm_backward = norm_backward,
          .rotate = rotate,
          .activation_forward = activation_forward,
          .activation_backward = activation_backward,
          .softmax = softmax,
          .dropout = dropout,
          .sum_of_squares = sum_of_squares,
          .adamw = adamw,
          .dot_lanes = dot_lanes,
          .weigh_scores = weigh_scores,
          .differentiate_scores = differentiate_scores};
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace upcast::kernels::cpu {
namespace {

std::vector<const Simd*> find_supported() {
  std::vector<const Simd*> tables;
  [[maybe_unused]] const int64_t targets = hwy::SupportedTargets();
#if HWY_TARGETS & HWY_AVX3
  static constexpr Simd kAvx512Bf16 = N_AVX3::table("AVX512_BF16", true);
  static constexpr Simd kAvx512 = N_AVX3::table("AVX512");
  if ((targets & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512bf16")) tables.push_back(&kAvx512Bf16);
  if ((targets & HWY_AVX3) != 0) tables.push_back(&kAvx512);
#endif
#if HWY_TARGETS & HWY_AVX2
  static constexpr Simd kAvx2 = N_AVX2::table("AVX2");
  if ((targets & HWY_AVX2) != 0) tables.push_back(&kAvx2);
#endif
#if HWY_TARGETS & HWY_NEON
  static constexpr Simd kNeon = N_NEON::table("NEON");
  if ((targets & HWY_NEON) != 0) tables.push_back(&kNeon);
#endif
  return tables;
}

std::atomic<const Simd*>& current() {
  static std::atomic<const Simd*> table = supported_simd().at(0);
  return table;
}

}  // namespace

const std::vector<const Simd*>& supported_simd() {
  static const std::vector<const Simd*> tables = find_supported();
  return tables;
}

const Simd& simd() {
  return *current().load(std::memory_order_relaxed);
}

void use_simd(const Simd& table) {
  current() = &table;
}

}  // namespace upcast::kernels::cpu
#endif
