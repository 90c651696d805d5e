// Which instruction set the CPU kernels run on.
#pragma once

#include <vector>

namespace upcast::kernels::cpu {

struct Simd;

// The instruction sets that this CPU has, fastest first. There are none before AVX2 or NEON.
const std::vector<const Simd*>& supported_simd();

// The fastest of them. It is alone in its source file, so that a test can link its own choice instead:
// Highway's SetSupportedTargetsForTest() cannot tell AVX512_BF16 from AVX512, which are one target to it.
const Simd& simd();

}  // namespace upcast::kernels::cpu
