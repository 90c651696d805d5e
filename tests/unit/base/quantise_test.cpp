#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "src/base/codecs/packed_matrix.h"
#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

kernels::Matrix quantised(const at::Tensor& values, Storage storage, const ScaleRule& rule = {}) {
  const auto rows = [&](int64_t first, int64_t count) { return values.narrow(0, first, count); };
  return quantise(WeightFormat::of(storage), values.size(0), values.size(1), rows, rule);
}

// Every 13-bit pattern of exponent and mantissa, so all ties and subnormals of the narrow types too.
TEST(Grid, RoundsAsACastDoes) {
  const at::Tensor all = at::arange(0, 0x7F800000, 1 << 12, at::kInt).view(at::kFloat);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    const Grid grid({.dtype = dtype});
    for (const at::Tensor& values : {all, all.neg()}) {
      const at::Tensor cast = values.clamp(-grid.largest(), grid.largest()).to(dtype).to(at::kFloat);
      const float* in = values.const_data_ptr<float>();
      for (int64_t n = 0; n < values.numel(); ++n) {
        ASSERT_EQ(grid.value(grid.nearest(in[n])), cast.const_data_ptr<float>()[n]) << dtype << " " << in[n];
        if (std::abs(in[n]) > grid.largest()) continue;
        const auto [below, above] = grid.around(in[n]);
        ASSERT_TRUE(grid.value(below) <= in[n] && in[n] <= grid.value(above)) << dtype << " " << in[n];
      }
    }
  }
}

TEST(Quantise, Fp8BlocksMatchTheirDefinitionAtRaggedEdgesAndAcrossBands) {
  const at::Tensor values = normal({300, 4200}, 1).mul(normal({300, 1}, 2).mul(3).exp());
  const kernels::Matrix matrix = quantised(values, Storage::fp8_e4m3);
  ASSERT_EQ(matrix.scales.sizes(), at::IntArrayRef({3, 33}));
  for (int64_t row = 0; row < 3; ++row) {
    for (int64_t col = 0; col < 33; ++col) {
      const auto block = [&](const at::Tensor& whole) {
        return whole.slice(0, row * 128, row * 128 + 128).slice(1, col * 128, col * 128 + 128);
      };
      const at::Tensor scale = block(values).abs().max().div(448);
      ASSERT_TRUE(matrix.scales[row][col].equal(scale));
      ASSERT_TRUE(block(values)
                      .div(scale)
                      .to(at::kFloat8_e4m3fn)
                      .to(at::kFloat)
                      .equal(block(matrix.data).to(at::kFloat)));
    }
  }
}

TEST(Quantise, CoarseScalesAreRoundedUpSoNothingClips) {
  const at::Tensor values = normal({256, 1024}, 3);
  const std::vector<float> maxima = block_maxima(WeightFormat::of(Storage::fp8_e4m3), values);
  for (const ScaleRule& rule :
       {ScaleRule{at::kBFloat16}, ScaleRule{at::kHalf}, ScaleRule{at::kFloat, true}}) {
    const kernels::Matrix matrix = quantised(values, Storage::fp8_e4m3, rule);
    const at::ScalarType held = rule.power_of_two ? at::kFloat8_e8m0fnu : rule.dtype;
    EXPECT_TRUE(matrix.scales.to(held).to(at::kFloat).equal(matrix.scales));
    const std::vector<float> scales = block_scales(matrix);
    for (size_t block = 0; block < scales.size(); ++block) {
      EXPECT_GE(scales[block] * 448, maxima[block]);
      EXPECT_LT(scales[block] * 448, maxima[block] * (rule.power_of_two ? 2 : 1.01));
    }
  }
}

TEST(Quantise, Nf4TakesUnder4Point2BitsAndHasItsKnownError) {
  const at::Tensor values = normal({1101, 1003}, 4);
  const kernels::Matrix matrix = quantised(values, Storage::nf4);
  EXPECT_LT(8.0 * packed_bytes(matrix).size() / values.numel(), 4.13);
  EXPECT_NEAR(relative_error(decode(matrix), values), 0.092, 0.002);
}

TEST(Quantise, ZerosStayZeroAndANanIsNotHidden) {
  for (const Storage storage : {Storage::fp8_e4m3, Storage::fp8_e5m2, Storage::nf4}) {
    const at::Tensor zeros = at::zeros({5, 70});
    EXPECT_TRUE(decode(quantised(zeros, storage)).equal(zeros));
    for (const float bad : {NAN, INFINITY}) {
      const at::Tensor values = normal({5, 70}, 5);
      values[3][9].fill_(bad);
      EXPECT_TRUE(std::isnan(decode(quantised(values, storage))[3][9].item<float>()));
    }
  }
}

}  // namespace
}  // namespace upcast::testing
