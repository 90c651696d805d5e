#include "kernels/cpu/simd_choice.h"

namespace upcast::kernels::cpu {

const Simd& simd() {
  static const Simd& fastest = *supported_simd().at(0);
  return fastest;
}

}  // namespace upcast::kernels::cpu
