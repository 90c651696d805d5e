// The values that the codes of 4-bit and 8-bit formats stand for.
#pragma once

#include <array>

namespace upcast::kernels {

// The 4-bit float of MXFP4 and NVFP4, and symmetric int4 with its offset.
inline constexpr std::array<float, 16> kE2m1Codebook = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                        -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
inline constexpr std::array<float, 16> kInt4Codebook = {-8, -7, -6, -5, -4, -3, -2, -1,
                                                        0,  1,  2,  3,  4,  5,  6,  7};

// The other two are bitsandbytes', in ascending order and equal to its own bit for bit.
const std::array<float, 16>& nf4_codebook();

// The 8-bit "dynamic" type of double quantisation (signed) and of 8-bit AdamW moments. It covers [-1, 1] if
// signed, and [0, 1] otherwise.
const std::array<float, 256>& dynamic_codebook(bool is_signed);

}  // namespace upcast::kernels
