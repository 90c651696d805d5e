#include "kernels/codebooks.h"

#include <algorithm>
#include <cmath>

namespace upcast::kernels {
namespace {

// Point `index` of torch.linspace(0.1, 1, intervals + 1) in fp32, which counts from the nearer end.
float boundary(int index, int intervals) {
  const float step = (1.0F - 0.1F) / static_cast<float>(intervals);
  return index < (intervals + 1) / 2 ? std::fma(step, static_cast<float>(index), 0.1F)
                                     : std::fma(-step, static_cast<float>(intervals - index), 1.0F);
}

// Seven decades below 1, each cut into twice as many equal intervals as the one below it. The codes are the
// intervals' centres, 0 and 1.
std::array<float, 256> make_dynamic_codebook(bool is_signed) {
  std::array<float, 256> codes{0.0F, 1.0F};
  size_t count = 2;
  int intervals = is_signed ? 1 : 2;
  for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    for (int i = 0; i < intervals; ++i) {
      const float centre = decade * ((boundary(i, intervals) + boundary(i + 1, intervals)) / 2);
      codes.at(count++) = centre;
      if (is_signed) codes.at(count++) = -centre;
    }
    intervals *= 2;
  }
  std::ranges::sort(codes);
  return codes;
}

}  // namespace

const std::array<float, 16>& nf4_codebook() {
  static constexpr std::array<float, 16> kCodes{
      -1.0F,          -0.6961928010F, -0.5250730515F, -0.3949174881F,
      -0.2844413817F, -0.1847734302F, -0.0910500363F, 0.0F,
      0.0795802996F,  0.1609302014F,  0.2461123019F,  0.3379152417F,
      0.4407098293F,  0.5626170039F,  0.7229568362F,  1.0F};
  return kCodes;
}

const std::array<float, 256>& dynamic_codebook(bool is_signed) {
  static const std::array<float, 256> with_sign = make_dynamic_codebook(true);
  static const std::array<float, 256> without_sign = make_dynamic_codebook(false);
  return is_signed ? with_sign : without_sign;
}

}  // namespace upcast::kernels
