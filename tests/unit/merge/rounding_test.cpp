#include "src/merge/rounding.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "kernels/kernels.h"
#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

constexpr std::array kNarrow = {Storage::bf16, Storage::fp8_e4m3, Storage::fp8_e5m2, Storage::nf4};

kernels::Matrix stored(const at::Tensor& values, Storage storage) {
  const WeightFormat format = WeightFormat::of(storage);
  if (!format.quantised()) return kernels::Matrix::dense(values.to(format.dtype));
  return quantise(format, values.size(0), values.size(1),
                  [&](int64_t first, int64_t count) { return values.narrow(0, first, count); });
}

Rounded merged(const kernels::Matrix& base, const at::Tensor& delta, MergeRounding rounding, uint64_t key = 0,
               std::optional<WeightFormat> format = std::nullopt) {
  RoundingTask task{.values = decode(base).add(delta),
                    .delta = delta,
                    .format = format.value_or(WeightFormat::of(base)),
                    .key = key};
  if (!format && base.encoding != kernels::Encoding::plain) task.base = base;
  task.round_plain = [&](const kernels::Rounding& how) {
    return kernels::cpu_kernels().widen_add_round(base, delta, how);
  };
  return round_merged(task, rounding);
}

double share_kept(const kernels::Matrix& base, const at::Tensor& delta, const Rounded& result) {
  const at::Tensor change = decode(result.matrix).to(at::kDouble).sub(decode(base));
  return change.mul(delta).sum().item<double>() / delta.to(at::kDouble).square().sum().item<double>();
}

TEST(Rounding, ASmallDeltaIsLostByNearestAndKeptByTheOthers) {
  for (const Storage storage : kNarrow) {
    SCOPED_TRACE(choice_name(storage));
    const kernels::Matrix base = stored(normal({700, 900}, 1), storage);
    const at::Tensor delta = normal({700, 900}, 2).mul(storage == Storage::bf16 ? 2e-4 : 3e-3);
    const Rounded nearest = merged(base, delta, MergeRounding::nearest);
    const Rounded stochastic = merged(base, delta, MergeRounding::stochastic);
    const Rounded automatic = merged(base, delta, MergeRounding::automatic);
    EXPECT_LT(share_kept(base, delta, nearest), 0.2);
    EXPECT_NEAR(share_kept(base, delta, stochastic), 1, 0.05);
    EXPECT_NEAR(share_kept(base, delta, automatic), 1, storage == Storage::nf4 ? 0.01 : 0.002);
    EXPECT_EQ(automatic.rounding, "error_feedback");
    for (const Rounded* result : {&nearest, &stochastic, &automatic}) {
      EXPECT_NEAR(result->sums.kept(), share_kept(base, delta, *result), 1e-3);
      const at::Tensor across = decode(result->matrix).sub(decode(base)).sub(delta, result->sums.kept());
      EXPECT_NEAR(result->sums.noise(), across.norm().div(decode(base).norm()).item<double>(), 1e-5);
      EXPECT_EQ(result->sums.clamped, 0);
    }
  }
}

TEST(Rounding, ErrorFeedbackLeavesEveryValueUnbiased) {
  const kernels::Matrix base = stored(normal({8, 64}, 3), Storage::fp8_e4m3);
  const at::Tensor delta = normal({8, 64}, 4).mul(5e-3);
  constexpr int kDraws = 1000;
  at::Tensor mean = at::zeros({8, 64}, at::kDouble);
  for (int key = 0; key < kDraws; ++key)
    mean.add_(decode(merged(base, delta, MergeRounding::automatic, key).matrix), 1.0 / kDraws);
  const at::Tensor exact = decode(base).add(delta);
  const double one_draw = relative_error(decode(merged(base, delta, MergeRounding::automatic).matrix), exact);
  EXPECT_LT(relative_error(mean, exact), 1.5 * one_draw / std::sqrt(kDraws));
}

TEST(Rounding, EqualWeightsCarryAnEqualDelta) {
  for (const Storage storage : kNarrow) {
    const kernels::Matrix base = stored(at::full({64, 128}, 1.0F), storage);
    const Rounded result = merged(base, at::full({64, 128}, 1e-3F), MergeRounding::automatic);
    EXPECT_NEAR(decode(result.matrix).to(at::kDouble).mean().item<double>(), 1.001, 2e-6)
        << choice_name(storage);
  }
}

TEST(Rounding, BlocksThatTheDeltaMissesKeepTheirValues) {
  for (const Storage storage : kNarrow) {
    const kernels::Matrix base = stored(normal({256, 128}, 5), storage);
    const at::Tensor delta = normal({256, 128}, 6).mul(1e-3);
    delta.slice(0, 128).zero_();
    const Rounded result = merged(base, delta, MergeRounding::automatic);
    EXPECT_TRUE(decode(result.matrix).slice(0, 128).equal(decode(base).slice(0, 128)))
        << choice_name(storage);
  }
}

TEST(Rounding, ScalesGrowWithALargeDeltaAndAutoIsNoNoisierThanNearest) {
  for (const Storage storage : kNarrow) {
    SCOPED_TRACE(choice_name(storage));
    const kernels::Matrix base = stored(normal({200, 300}, 7), storage);
    const at::Tensor delta = normal({200, 300}, 8).mul(3);
    const Rounded nearest = merged(base, delta, MergeRounding::nearest);
    EXPECT_LE(merged(base, delta, MergeRounding::automatic).sums.error_squares, nearest.sums.error_squares);
    const Rounded stochastic = merged(base, delta, MergeRounding::stochastic);
    EXPECT_LT(stochastic.sums.error_squares, 2.3 * nearest.sums.error_squares);
    EXPECT_NEAR(stochastic.sums.kept(), 1, 0.01);
  }
}

// Its own rounding error dithers the delta, and unbiased rounding would only double that error.
TEST(Rounding, ABaseThatIsNotOnTheGridIsRoundedToNearest) {
  const kernels::Matrix base = kernels::Matrix::dense(normal({64, 64}, 9));
  const Rounded result = merged(base, normal({64, 64}, 10).mul(3e-3), MergeRounding::automatic, 0,
                                WeightFormat::of(Storage::nf4));
  EXPECT_EQ(result.rounding, "nearest");
}

TEST(Rounding, UnscaledFormatsClampAndCount) {
  for (const auto& [dtype, largest] :
       {std::pair(at::kFloat8_e4m3fn, 448.0F), {at::kFloat8_e5m2, 57344.0F}, {at::kHalf, 65504.0F}}) {
    const kernels::Matrix base = kernels::Matrix::dense(at::zeros({4, 4}).to(dtype));
    const at::Tensor delta = at::zeros({4, 4});
    delta[0].fill_(1e5);
    delta[1][0].fill_(-1e5);
    for (const MergeRounding rounding :
         {MergeRounding::nearest, MergeRounding::stochastic, MergeRounding::automatic}) {
      const Rounded result = merged(base, delta, rounding);
      EXPECT_TRUE(decode(result.matrix).equal(delta.clamp(-largest, largest)));
      EXPECT_EQ(result.sums.clamped, 5);
    }
  }
}

TEST(Report, APoorMergeNamesTheWiderDtype) {
  using ::testing::ElementsAre;
  using ::testing::HasSubstr;
  const MergeSums lost{
      .values = 1, .base_squares = 1e4, .delta_squares = 1, .error_squares = 0.81, .error_along_delta = -0.9};
  MergeReport report{.tensors = {{"w", "fp8_e4m3", "nearest", lost}}};
  EXPECT_THAT(report.warnings(),
              ElementsAre(HasSubstr("10.0% of the adapter's delta. Use merge.dtype=bf16")));
  report.tensors[0].format = "bf16";
  EXPECT_THAT(report.warnings(), ElementsAre(HasSubstr("merge.dtype=fp32")));

  report.tensors[0].sums.error_along_delta = 0;
  report.losses = {.base = 3, .adapted = 2, .merged = 2.01};
  EXPECT_THAT(report.warnings(), ElementsAre());
  report.losses->merged = 2.5;
  EXPECT_THAT(report.warnings(), ElementsAre(HasSubstr("50.0% of the adapter's gain")));
  EXPECT_EQ(report.json()["losses"]["gain_kept"], 0.5);
}

}  // namespace
}  // namespace upcast::testing
