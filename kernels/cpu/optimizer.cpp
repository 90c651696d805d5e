#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "kernels/codebooks.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {
namespace {

// Finds the nearest code without a binary search. A float's upper 16 bits index the lowest candidate. Floats
// that share those bits span at most one midpoint between codes, so one comparison settles it.
class CodeFinder {
 public:
  explicit CodeFinder(bool is_signed) : codebook(dynamic_codebook(is_signed)) {
    for (size_t i = 0; i + 1 < codebook.size(); ++i) midpoints_[i] = (codebook[i] + codebook[i + 1]) * 0.5F;
    midpoints_.back() = std::numeric_limits<float>::infinity();
    for (uint32_t upper = 0; upper < lowest_.size(); ++upper) {
      const auto least = std::bit_cast<float>(upper << 16 | (upper >= 0x8000 ? 0xFFFF : 0));
      lowest_[upper] = std::ranges::lower_bound(midpoints_, least) - midpoints_.begin();
    }
  }

  uint8_t nearest(float value) const {
    const uint8_t code = lowest_[std::bit_cast<uint32_t>(value) >> 16];
    return code + (midpoints_[code] < value ? 1 : 0);
  }

  const std::array<float, 256>& codebook;

 private:
  std::array<float, 256> midpoints_{};
  std::array<uint8_t, 1 << 16> lowest_{};
};

// Dequantises (open) and requantises (close) an 8-bit moment, a block at a time. An fp32 one is
// used in place.
class MomentBlocks {
 public:
  MomentBlocks(const Moment& moment, bool is_signed) : scales_(floats_of(moment.scales)) {
    if (!moment.scales.defined()) {
      values_ = floats_of(moment.data);
      return;
    }
    static const CodeFinder with_sign(true);
    static const CodeFinder without_sign(false);
    finder_ = is_signed ? &with_sign : &without_sign;
    codes_ = moment.data.data_ptr<uint8_t>();
  }

  float* open(int64_t block, float* buffer) const {
    if (!finder_) return values_ + block * kMomentBlock;
    const uint8_t* const codes = codes_ + block * kMomentBlock;
    const float scale = scales_[block];
    for (int64_t i = 0; i < kMomentBlock; ++i) buffer[i] = finder_->codebook[codes[i]] * scale;
    return buffer;
  }

  void close(int64_t block, float* buffer) const {
    if (!finder_) return;
    scales_[block] = simd().largest(buffer, kMomentBlock);
    const float divisor = scales_[block] > 0 ? scales_[block] : 1;
    for (int64_t i = 0; i < kMomentBlock; ++i) buffer[i] /= divisor;
    uint8_t* const codes = codes_ + block * kMomentBlock;
    const CodeFinder& finder = *finder_;
    for (int64_t i = 0; i < kMomentBlock; ++i) codes[i] = finder.nearest(buffer[i]);
  }

 private:
  float* scales_;
  float* values_ = nullptr;
  uint8_t* codes_ = nullptr;
  const CodeFinder* finder_ = nullptr;
};

}  // namespace

at::Tensor sum_of_squares(const at::Tensor& values) {
  constexpr int64_t kPiece = 16384;  // fixed, so that the reduction order is too
  const float* const data = floats_of(values);
  const int64_t count = values.numel();
  std::vector<double> sums(divide_up(count, kPiece));
  for_each_share(std::ssize(sums), kPiece, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      sums[i] = simd().sum_of_squares(data + i * kPiece, std::min(kPiece, count - i * kPiece));
    }
  });
  return allocate({1}, at::kDouble).fill_(std::accumulate(sums.begin(), sums.end(), 0.0));
}

void adamw(const at::Tensor& values, const at::Tensor& gradients, const Moment& first, const Moment& second,
           const AdamStep& step) {
  const int64_t count = values.numel();
  TORCH_CHECK(count % kMomentBlock == 0 || !(first.scales.defined() || second.scales.defined()),
              "8-bit moments come in blocks of ", kMomentBlock, ", not ", count, " values");
  const AdamCoefficients coefficients = adam_coefficients(step);
  float* const value = floats_of(values);
  const float* const gradient = floats_of(gradients);
  const MomentBlocks m(first, true);
  const MomentBlocks v(second, false);
  for_each_share(divide_up(count, kMomentBlock), kMomentBlock, [&](int64_t begin, int64_t end) {
    alignas(64) float m_buffer[kMomentBlock];
    alignas(64) float v_buffer[kMomentBlock];
    for (int64_t block = begin; block < end; ++block) {
      const int64_t start = block * kMomentBlock;
      simd().adamw(coefficients, std::min(kMomentBlock, count - start), value + start, gradient + start,
                   m.open(block, m_buffer), v.open(block, v_buffer));
      m.close(block, m_buffer);
      v.close(block, v_buffer);
    }
  });
}

}  // namespace upcast::kernels::cpu
