// The tuned CPU kernels, with every instruction set that this CPU has.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>

#include "kernels/checks/trial.h"
#include "kernels/codebooks.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/tools/fma_peak.h"
#include "tests/unit/kernels/cases/all_cases.h"

namespace upcast::kernels {
namespace {

const cpu::Simd* chosen_simd = nullptr;

}  // namespace

// Takes the place of kernels/cpu/simd_choice.cpp in this program.
const cpu::Simd& cpu::simd() {
  return chosen_simd != nullptr ? *chosen_simd : *supported_simd().at(0);
}

namespace {

using checks::Trial;
using Tensors = std::vector<at::Tensor>;

void expect_same_bits(const Tensors& first, const Tensors& second) {
  ASSERT_EQ(first.size(), second.size());
  for (size_t i = 0; i < first.size(); ++i) EXPECT_TRUE(first[i].equal(second[i])) << "result " << i;
}

std::vector<std::string> start_up_problems(const Kernels& kernels, Compute compute) {
  std::vector<std::string> refusals;
  Context context;
  context.on_refusal = [&](const std::string& message) { refusals.push_back(message); };
  std::vector<std::string> problems = check_kernels(kernels, context, at::kCPU, compute);
  const AttentionKind windowed{.heads = 4, .kv_heads = 2, .head_dim = 64, .window = true};
  std::ranges::copy(check_mixers(kernels, context, at::kCPU, compute, {.attention = {windowed}}),
                    std::back_inserter(problems));
  problems.insert(problems.end(), refusals.begin(), refusals.end());
  return problems;
}

Tensors products(Trial& trial, Compute compute) {
  const at::ScalarType dtype = activation_dtype(compute);
  const std::vector<Matrix> parts{Matrix::dense(trial.uniform({200, 1300})),
                                  Matrix::dense(trial.uniform({72, 1300}))};
  const at::Tensor x = trial.uniform({101, 1300}).to(dtype);
  const at::Tensor y = trial.kernels.frozen_product(trial.context, x, parts, Direction::forward, compute, {});
  const at::Tensor gradient = trial.uniform({1300, 272});
  trial.kernels.dense_product(gradient, x.t(), y, 0.3F, true);
  return {y, trial.kernels.frozen_product(trial.context, y, parts, Direction::backward, compute, {}),
          gradient};
}

Tensors attention(Trial& trial) {
  const Segments segments{.offsets = {0, 70, 71, 200}, .longest = 129};
  const AttentionSpec spec{.queries = &segments, .keys = &segments, .bias = trial.uniform({6, 257})};
  const auto make = [&] {
    return Qkv{trial.uniform({200, 6, 24}), trial.uniform({200, 2, 24}), trial.uniform({200, 2, 24})};
  };
  const Qkv inputs = make();
  const at::Tensor d_bias = at::zeros({6, 257});
  const AttentionResult result = trial.kernels.attention_forward(trial.context, inputs, spec);
  const Qkv gradients = trial.kernels.attention_backward(trial.context, d_bias, trial.uniform({200, 6, 24}),
                                                         inputs, result, spec);
  return {result.out, gradients.q, gradients.k, gradients.v, d_bias};
}

constexpr AdamStep kStep{
    .learning_rate = 0.01, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8, .weight_decay = 0.1, .step = 2};

// One update of a buffer, made in pieces of `piece` values.
Tensors update(const Kernels& kernels, int64_t piece) {
  constexpr int64_t kCount = 100'003;
  Trial trial(kernels, at::kCPU);
  Tensors all{trial.uniform({kCount}), trial.uniform({kCount}), trial.uniform({kCount}),
              trial.uniform({kCount}, 0, 1)};
  for (int64_t first = 0; first < kCount; first += piece) {
    const auto part = [&](size_t i) { return all[i].slice(0, first, first + piece); };
    kernels.adamw(part(0), part(1), {part(2)}, {part(3)}, kStep);
  }
  all.push_back(kernels.sum_of_squares(all[0]));
  return all;
}

class CpuKernels : public testing::TestWithParam<const cpu::Simd*> {
 protected:
  void SetUp() override { chosen_simd = GetParam(); }

  void TearDown() override {
    chosen_simd = nullptr;
    at::set_num_threads(threads_);
  }

 private:
  int threads_ = at::get_num_threads();
};

TEST_P(CpuKernels, AgreeWithTheReference) {
  at::set_num_threads(1);  // the other tests show that more give the same bits
  EXPECT_STREQ(cpu::simd_name(), GetParam()->name);
  for (const checks::Case& check : checks::all_cases()) {
    EXPECT_EQ(check.run(cpu_kernels(), at::kCPU), "") << check.operation << ": " << check.name;
  }
}

TEST_P(CpuKernels, PassTheStartUpCheckOnSeveralThreads) {
  at::set_num_threads(3);
  for (const Compute compute : {Compute::fp32, Compute::bf16, Compute::fp16, Compute::fp8}) {
    EXPECT_THAT(start_up_problems(cpu_kernels(), compute), testing::IsEmpty());
  }
}

TEST_P(CpuKernels, GiveTheSameBitsOnAnyNumberOfThreads) {
  const auto run = [](int threads) {
    at::set_num_threads(threads);
    Trial trial(cpu_kernels(), at::kCPU);
    Tensors all = attention(trial);
    const auto add = [&](const Tensors& more) { all.insert(all.end(), more.begin(), more.end()); };
    for (const Compute compute : {Compute::fp32, Compute::bf16, Compute::fp16, Compute::fp8})
      add(products(trial, compute));
    add(update(cpu_kernels(), 1 << 20));
    const at::Tensor x = trial.uniform({90, 700});
    const NormWeights weights{.gain = trial.uniform({700})};
    const NormResult norm = trial.kernels.norm_forward(x, x, weights, {});
    add({norm.out, trial.kernels.norm_backward(x, x, norm.sum, norm.stats, weights, {}).sum,
         trial.kernels.activation_forward(x, Activation::silu, true, 0),
         trial.kernels.widen_add_round(Matrix::dense(x), x, {at::kBFloat16, 5}),
         trial.kernels.softmax_chunk(x.clone(), trial.integers({90}, 700), 0)});
    return all;
  };
  const Tensors alone = run(1);
  for (const int threads : {2, 5}) expect_same_bits(run(threads), alone);
}

TEST_P(CpuKernels, GiveATokenTheSameProductInAnyBatch) {
  Trial trial(cpu_kernels(), at::kCPU);
  const std::vector<Matrix> parts{Matrix::dense(trial.uniform({100, 1300}).to(at::kBFloat16))};
  for (const Compute compute : {Compute::fp32, Compute::bf16, Compute::fp16, Compute::fp8}) {
    const at::Tensor x = trial.uniform({2100, 1300}).to(activation_dtype(compute));
    const auto product = [&](const at::Tensor& rows) {
      return trial.kernels.frozen_product(trial.context, rows, parts, Direction::forward, compute, {});
    };
    const at::Tensor all = product(x);
    for (const int64_t rows : {1, 3, 16, 17, 32, 33})  // the form for few rows, at each of its widths
      expect_same_bits({product(x.narrow(0, 2060, rows))}, {all.narrow(0, 2060, rows)});
  }
}

TEST_P(CpuKernels, UpdateAlikeInAnyPiecesAndOnAnyInstructionSet) {
  const Tensors in_pieces = update(cpu_kernels(), 1001);
  chosen_simd = cpu::supported_simd().back();
  expect_same_bits(in_pieces, update(cpu_kernels(), 1 << 20));
}

// With both betas 0 the moments are the gradient and its square, so these can be set on and beside every
// border between codes.
TEST_P(CpuKernels, ChooseTheReferencesCodesAtEveryMidpoint) {
  std::vector<float> points;
  for (const bool is_signed : {true, false}) {
    const std::array<float, 256>& codes = dynamic_codebook(is_signed);
    for (const float toward : {-2.0F, 2.0F, checks::kNan}) {
      for (size_t i = 0; i < 255; ++i) {
        const float midpoint = (codes[i] + codes[i + 1]) / 2;
        const float point = is_signed ? midpoint : std::sqrt(midpoint);
        points.push_back(std::isnan(toward) ? point : std::nextafter(point, toward));
      }
      points.push_back(1);
    }
  }
  const int64_t count = std::ssize(points);
  const at::Tensor gradients = at::empty({count});
  std::ranges::copy(points, gradients.data_ptr<float>());
  const auto run = [&](const Kernels& kernels) {
    const Moment first{at::zeros({count}, at::kByte), at::zeros({count / kMomentBlock})};
    const Moment second{first.data.clone(), first.scales.clone()};
    kernels.adamw(at::zeros({count}), gradients, first, second, {.eps = 1});
    return Tensors{first.data, first.scales, second.data, second.scales};
  };
  expect_same_bits(run(cpu_kernels()), run(reference_kernels()));
}

TEST_P(CpuKernels, MeasureAPeakForTheDtypesTheyMultiply) {
  EXPECT_EQ(cpu_has_native_bf16(), GetParam()->pairs);
  const cpu::Simd& simd = *GetParam();
  EXPECT_EQ(simd.saturate(10, false), 10.0 * 2 * simd.tile_rows * simd.panel_cols);
  if (!simd.pairs) {
    EXPECT_FALSE(cpu::measure_peak_gflops(at::kBFloat16));
  }
}

TEST_P(CpuKernels, RefuseOperandsThatTheyWouldMisread) {
  const at::Tensor x = at::zeros({4, 6});
  const std::vector<Matrix> parts{Matrix::dense(at::zeros({3, 5}))};
  Context context;
  EXPECT_THROW(cpu_kernels().frozen_product(context, x, parts, Direction::forward, Compute::fp32, {}),
               c10::Error);
  const std::vector<ExtraDepth> past_the_last_row{{at::zeros({3, 2}), at::zeros({2, 3}), 0, 2}};
  EXPECT_THROW(cpu_kernels().frozen_product(context, at::zeros({4, 5}), parts, Direction::forward,
                                            Compute::fp32, past_the_last_row),
               c10::Error);
  EXPECT_THROW(cpu_kernels().activation_forward(x.t(), Activation::relu, false, 0), c10::Error);
  EXPECT_THROW(cpu_kernels().activation_forward(x.to(at::kHalf), Activation::relu, false, 0), c10::Error);
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::ValuesIn(cpu::supported_simd()),
                         [](const auto& test) { return std::string(test.param->name); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CpuKernels);

TEST(ReferenceKernels, UpdateAlikeInAnyPiecesAndOnAnyNumberOfThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  const Tensors whole = update(reference_kernels(), 1 << 20);
  at::set_num_threads(1);
  expect_same_bits(update(reference_kernels(), 1001), whole);
  at::set_num_threads(threads);
}

TEST(CheckKernels, NamesEachOperationThatIsWrongOrFails) {
  Kernels broken = reference_kernels();
  broken.sum_of_squares = [](const at::Tensor& values) {
    return reference_kernels().sum_of_squares(values.slice(0, 1));
  };
  broken.dropout = [](const at::Tensor& x, const at::Tensor&, uint64_t, float) { return x.view({7, -1}); };
  EXPECT_THAT(start_up_problems(broken, Compute::fp32),
              testing::ElementsAre(testing::ContainsRegex("^linear .* dropout"),
                                   testing::ContainsRegex("^dropout .*invalid"),
                                   testing::ContainsRegex("^sum_of_squares .*the sum has .* instead of")));
}

TEST(CheckKernels, NoticesAProductThatSkipsTheRounding) {
  Kernels broken = reference_kernels();
  broken.frozen_product = [](Context& context, const at::Tensor& x, std::span<const Matrix> parts,
                             Direction direction, Compute, std::span<const ExtraDepth> extras) {
    return reference_kernels()
        .frozen_product(context, x.to(at::kFloat), parts, direction, Compute::fp32, extras)
        .to(x.scalar_type());
  };
  for (const Compute compute : {Compute::bf16, Compute::fp16, Compute::fp8}) {
    EXPECT_THAT(start_up_problems(broken, compute), testing::Contains(testing::StartsWith("frozen_product")));
  }
}

}  // namespace
}  // namespace upcast::kernels
