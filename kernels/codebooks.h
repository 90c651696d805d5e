// The code values of bitsandbytes' formats, in ascending order and equal to its own bit for bit.
#pragma once

#include <array>

namespace upcast::kernels {

const std::array<float, 16>& nf4_codebook();

// The 8-bit "dynamic" type of double quantisation (signed) and of 8-bit AdamW moments. It covers [-1, 1] if
// signed, and [0, 1] otherwise.
const std::array<float, 256>& dynamic_codebook(bool is_signed);

}  // namespace upcast::kernels
