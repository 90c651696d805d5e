// The code values of bitsandbytes' formats, in ascending order and equal to its own bit for bit.
#pragma once

#include <array>

namespace upcast::kernels {

const std::array<float, 16>& nf4_codebook();

// The 8-bit "dynamic" type, over [-1, 1] if signed and [0, 1] otherwise. Double quantisation uses the signed
// one.
const std::array<float, 256>& dynamic_codebook(bool is_signed);

}  // namespace upcast::kernels
