// Attention on a pretend GPU: the route that it takes, what that costs, and what takes over from a route that
// is wrong or refused.
#include <ATen/ops/rand.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include "kernels/checks/cases.h"
#include "kernels/spare.h"
#include "tests/unit/cuda/simulator/ledger.h"
#include "tests/unit/cuda/simulator/pretend_gpu.h"
#include "tests/unit/cuda/simulator/simt.h"
#include "tests/unit/kernels/cases/cuda_cases.h"

namespace upcast::kernels::checks {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;
using testing::StartsWith;

constexpr auto kBf16 = at::kBFloat16;
const std::string kCudnn = "cudnn attention";
const std::string kFlash = "flash attention";
const std::string kEfficient = "memory-efficient attention";
const std::string kTensorCores = "tensor-core attention";
const std::string kPlainCores = "CUDA-core attention";

// Fused q, k and v of 4 and 2 heads, for tests that count and do not compare.
struct Batch {
  explicit Batch(const std::vector<int64_t>& lengths, int64_t head_dim = 16) : segments{.offsets = {0}} {
    for (const int64_t length : lengths) {
      segments.offsets.push_back(segments.offsets.back() + length);
      segments.longest = std::max(segments.longest, length);
    }
    segments.device_offsets = at::tensor(segments.offsets).to(at::kInt);
    const at::Tensor fused = at::rand({segments.offsets.back(), 8, head_dim}).to(kBf16);
    inputs = {fused.narrow(1, 0, 4), fused.narrow(1, 4, 2), fused.narrow(1, 6, 2)};
  }
  Batch(const Batch&) = delete;

  Segments segments;
  Qkv inputs;
  AttentionSpec spec{.queries = &segments, .keys = &segments, .scale = 0.25F, .operand_dtype = kBf16};
};

class Attention : public testing::Test {
 protected:
  void SetUp() override { start(90); }
  void TearDown() override {
    start(90);
    simt::counts_only() = false;
  }

  void start(int capability) {
    simt::pretend_gpu() = {.capability = capability};
    simt::ledger() = {};
    said.clear();
    context = {};
    context.on_refusal = [this](const std::string& message) { said.push_back(message); };
  }

  // By name, since the last call.
  static std::map<std::string, int64_t> launches() {
    std::map<std::string, int64_t> counts;
    for (const auto& [name, entry] : std::exchange(simt::ledger(), {}).operations)
      counts[name] = entry.launches;
    return counts;
  }

  // The attention kernels that a case runs. It must also pass.
  std::vector<std::string> route(const AttentionSetup& setup) {
    launches();
    const Case test = attention_case(setup);
    EXPECT_EQ(test.compare(cuda_kernels(), context, at::kCPU), "") << test.name;
    std::vector<std::string> names;
    for (const auto& [name, count] : launches()) {
      if (name.ends_with("attention")) names.push_back(name);
    }
    return names;
  }

  std::string route_on(int capability, const AttentionSetup& setup) {
    start(capability);
    const std::vector<std::string> names = route(setup);
    EXPECT_THAT(said, IsEmpty());
    return names.size() == 1 ? names.front() : testing::PrintToString(names);
  }

  AttentionResult forward(const Batch& batch) {
    return cuda_kernels().attention_forward(context, batch.inputs, batch.spec);
  }

  Qkv backward(const Batch& batch, const AttentionResult& result, const at::Tensor& d_bias = {}) {
    return cuda_kernels().attention_backward(context, d_bias, result.out, batch.inputs, result, batch.spec);
  }

  std::vector<std::string> check_at_start_up(Compute compute, bool softcap = false) {
    const AttentionKind kind{.heads = 2, .kv_heads = 1, .head_dim = 16, .window = true, .softcap = softcap};
    return check_mixers(cuda_kernels(), context, at::kCPU, compute, {.attention = {kind}});
  }

  static int64_t plans() {
    return std::ranges::count_if(simt::pretend_gpu().calls,
                                 [](const std::string& call) { return call.starts_with("cudnn_plan"); });
  }

  Context context;
  std::vector<std::string> said;
};

TEST_F(Attention, TakesTheFastestKernelThatFits) {
  for (const at::ScalarType operands : {kBf16, at::kHalf}) {
    const AttentionSetup usual{.operands = operands, .head_dim = 16, .window = 4};
    for (const int gpu : {90, 100, 103}) EXPECT_EQ(route_on(gpu, usual), kCudnn);
    for (const int gpu : {80, 86, 89, 120}) EXPECT_EQ(route_on(gpu, usual), kFlash);
    EXPECT_EQ(route_on(75, usual), operands == kBf16 ? kPlainCores : kEfficient);
    EXPECT_EQ(route_on(90, {.operands = operands, .head_dim = 16, .softcap = 5}), kTensorCores);
    EXPECT_EQ(route_on(80, {.operands = operands, .head_dim = 16, .bias = true}), kTensorCores);
  }
  EXPECT_EQ(route_on(75, {.operands = at::kHalf, .head_dim = 16, .softcap = 5}), kTensorCores);
  EXPECT_EQ(route_on(90, {.operands = kBf16, .head_dim = 256}), kCudnn);
  EXPECT_EQ(route_on(100, {.operands = kBf16, .head_dim = 256}), kFlash);
  EXPECT_EQ(route_on(90, {.operands = kBf16, .head_dim = 72}), kFlash);
  EXPECT_EQ(route_on(86, {.operands = kBf16, .head_dim = 208}), kEfficient);
  EXPECT_EQ(route_on(90, {.operands = kBf16, .head_dim = 12}), kPlainCores);
  EXPECT_EQ(route_on(90, {.operands = at::kFloat}), kEfficient);
  EXPECT_EQ(route_on(90, {.operands = at::kFloat, .head_dim = 16, .softcap = 5}), kPlainCores);
  EXPECT_THAT(route({.operands = kBf16, .head_dim = 264, .softcap = 5}), IsEmpty());
}

TEST_F(Attention, SinksAndWideHeadsStayOnFusedKernels) {
  const AttentionSetup sinks{.operands = kBf16, .head_dim = 64, .window = 4, .sinks = true};
  EXPECT_EQ(route_on(90, sinks), kCudnn);
  EXPECT_EQ(route_on(80, sinks), kFlash);
  EXPECT_EQ(route_on(90, {.operands = kBf16, .head_dim = 512}), kEfficient);
}

// The backward's scratch would pad each of these examples to the longest.
TEST_F(Attention, WideHeadsTakeAFewCallsForOneLongExampleAmongManyShortOnes) {
  simt::counts_only() = true;
  std::vector<int64_t> lengths(200, 2);
  lengths[100] = 2048;
  const Batch batch(lengths, 512);
  const AttentionResult result = forward(batch);
  EXPECT_THAT(launches().at(kEfficient), testing::AllOf(testing::Gt(1), testing::Lt(5)));
  EXPECT_EQ(backward(batch, result).k.sizes(), batch.inputs.k.sizes());
}

// OnHopper.MatchesTheReference has only the first route of each case.
TEST_F(Attention, FlashMatchesTheReference) {
  start(80);
  std::vector<Case> cases = cuda_cases();
  std::erase_if(cases, [](const Case& test) {
    return test.name.find(" cap ") != std::string::npos || test.name.find(" bias") != std::string::npos ||
           test.name.starts_with("Float");
  });
  EXPECT_THAT(failures(cases, "attention", at::kCPU, 80), IsEmpty());
  EXPECT_GT(launches()[kFlash], 40);
}

TEST_F(Attention, CudnnIsOneLaunchEachWayAfterAMicroBatchsFirstLayer) {
  Batch batch({30, 1, 9});
  batch.spec.spare = 16;
  backward(batch, forward(batch));
  EXPECT_THAT(launches(), ElementsAre(Pair(kCudnn, 2), Pair("ragged_offsets", 2)));

  batch.spec.window = 8;
  const AttentionResult result = forward(batch);
  EXPECT_THAT(launches(), ElementsAre(Pair(kCudnn, 1)));
  EXPECT_EQ(spare_after(result.out), 16);
  const Qkv gradients = backward(batch, result);
  EXPECT_THAT(launches(), ElementsAre(Pair(kCudnn, 1)));
  EXPECT_TRUE(gradients.q.is_contiguous() && gradients.k.is_contiguous() && gradients.v.is_contiguous());
}

TEST_F(Attention, SpareValuesAreGrantedOnlyIfRowsStayAligned) {
  for (const float softcap : {0.0F, 5.0F}) {
    for (const auto& [asked, granted] : {std::pair(24, 24), std::pair(3, 0)}) {
      Batch batch({7, 2});
      batch.spec.softcap = softcap;
      batch.spec.spare = asked;
      EXPECT_EQ(spare_after(forward(batch).out), granted);
    }
  }
}

TEST_F(Attention, CudnnTakesMisalignedInputsAndAGradientOfAnotherStride) {
  Batch batch({7, 2});
  batch.spec.spare = 8;
  const AttentionResult result = forward(batch);
  const Qkv expected = backward(batch, result);

  batch.inputs.q = at::empty({9 * 64 + 1}, kBf16).slice(0, 1).view({9, 4, 16}).copy_(batch.inputs.q);
  const Qkv found = cuda_kernels().attention_backward(context, {}, result.out.contiguous(), batch.inputs,
                                                      forward(batch), batch.spec);
  EXPECT_TRUE(found.q.equal(expected.q) && found.k.equal(expected.k) && found.v.equal(expected.v));
  EXPECT_EQ(launches()[kCudnn], 4);
}

TEST_F(Attention, CudnnPlansServeWholeBuckets) {
  simt::counts_only() = true;
  const auto new_plans = [&](int64_t examples, int64_t length) {
    const int64_t before = plans();
    const Batch batch(std::vector<int64_t>(examples, length));
    backward(batch, forward(batch));
    return plans() - before;
  };
  EXPECT_EQ(new_plans(1, 2), 2);
  EXPECT_EQ(new_plans(32, 32), 0);
  EXPECT_EQ(new_plans(33, 2), 2);
  EXPECT_EQ(new_plans(1, 1025), 2);
  EXPECT_EQ(new_plans(4, 512), 0);
  EXPECT_EQ(new_plans(1025, 64), 2);
  EXPECT_EQ(new_plans(1536, 64), 0);
}

TEST_F(Attention, FlashTakesOverWhenPlansDoNotSettle) {
  simt::counts_only() = true;
  Batch batch({3});
  for (int i = 0; i < 600; ++i) {
    batch.spec.scale += 1;
    forward(batch);
  }
  EXPECT_EQ(plans(), 512);
  EXPECT_EQ(launches()[kFlash], 600 - 512);
  EXPECT_THAT(said, ElementsAre(HasSubstr("more than 512 plans")));
}

TEST_F(Attention, OurLaunchesDoNotGrowWithTheExamples) {
  simt::counts_only() = true;
  for (const int64_t examples : {1, 300}) {
    Batch capped(std::vector<int64_t>(examples, 5), 256);
    capped.spec.softcap = 50;
    backward(capped, forward(capped));
    EXPECT_THAT(launches(), ElementsAre(Pair(kTensorCores, 4)));

    Batch biased(std::vector<int64_t>(examples, 5), 20);
    biased.spec.bias = at::rand({4, 9});
    backward(biased, forward(biased), at::rand({4, 9}));
    EXPECT_THAT(launches(), ElementsAre(Pair(kPlainCores, 4)));
  }
}

// In instructions that were really simulated, since the ledger counts what the mask leaves by definition.
TEST_F(Attention, OurKernelsSkipWhatTheMaskHides) {
  const auto work = [&](int64_t length, bool causal, int64_t window) {
    Batch batch({length});
    batch.spec.causal = causal;
    batch.spec.window = window;
    batch.spec.bias = at::rand({4, 2 * length - 1});
    const int64_t before = simt::pretend_gpu().tensor_core_products;
    backward(batch, forward(batch), batch.spec.bias.clone());
    return static_cast<double>(simt::pretend_gpu().tensor_core_products - before);
  };
  EXPECT_LT(work(256, true, 0), 0.6 * work(256, false, 0));
  EXPECT_LT(work(512, true, 16), 2.1 * work(256, true, 16));
}

TEST_F(Attention, TheLedgerCountsTheSamePairsOnEveryRoute) {
  simt::counts_only() = true;
  for (const auto& [causal, window] : {std::pair(false, 0), std::pair(true, 0), std::pair(true, 7)}) {
    Batch batch({40, 3, 7, 8});
    batch.spec.causal = causal;
    batch.spec.window = window;
    forward(batch);
    batch.spec.softcap = 5;
    forward(batch);
    const auto operations = std::exchange(simt::ledger(), {}).operations;
    EXPECT_EQ(operations.at(kTensorCores).total.flops, operations.at(kCudnn).total.flops);
  }
}

// The simulator reverses the order of blocks, warps and lanes with each launch.
TEST_F(Attention, OurKernelsGiveTheSameBitsInAnyOrder) {
  Batch batch({70, 9});
  batch.spec.bias = at::rand({4, 139});
  const auto results = [&] {
    const AttentionResult result = forward(batch);
    const at::Tensor d_bias = batch.spec.bias.clone();
    const Qkv gradients = backward(batch, result, d_bias);
    return std::vector{result.out, gradients.q, gradients.k, gradients.v, d_bias};
  };
  const std::vector<at::Tensor> first = results();
  forward(batch);
  const std::vector<at::Tensor> second = results();
  for (size_t i = 0; i < first.size(); ++i) EXPECT_TRUE(first[i].equal(second[i])) << "result " << i;
}

TEST_F(Attention, ASoundGpuPassesTheStartUpCheckOnEveryRoute) {
  EXPECT_THAT(check_at_start_up(Compute::bf16), IsEmpty());
  EXPECT_THAT(said, IsEmpty());
  auto counts = launches();
  for (const std::string& name : {kCudnn, kFlash, kEfficient, kTensorCores, kPlainCores}) {
    EXPECT_GT(counts[name], 0) << name;
  }
}

struct Fault {
  int capability;
  Compute compute;
  std::string call;
  std::string culprit;
  std::string successor;
};

TEST_F(Attention, TheNextRouteTakesOverFromOneThatIsWrongOrRefusesAtStartUp) {
  const std::vector<Fault> faults{
      {90, Compute::bf16, "cudnn_forward", "cuDNN attention", kFlash},
      {100, Compute::fp16, "cudnn_backward", "cuDNN attention", kFlash},
      {80, Compute::bf16, "_flash_attention_forward", "Flash attention", kEfficient},
      {80, Compute::fp16, "_flash_attention_backward", "Flash attention", kEfficient},
      {75, Compute::fp16, "_efficient_attention_forward", "Memory-efficient attention", kTensorCores},
      {90, Compute::fp32, "_efficient_attention_backward", "Memory-efficient attention", kPlainCores}};
  for (const Fault& fault : faults) {
    for (const bool refuses : {false, true}) {
      SCOPED_TRACE(fault.call + (refuses ? " refuses" : " is wrong"));
      start(fault.capability);
      (refuses ? simt::pretend_gpu().refusing_call : simt::pretend_gpu().wrong_call) = fault.call;
      EXPECT_THAT(check_at_start_up(fault.compute), IsEmpty());
      EXPECT_THAT(said, ElementsAre(AllOf(StartsWith(fault.culprit), HasSubstr("takes over"),
                                          HasSubstr(refuses ? "as planted" : "instead of"))));
      const auto operands = fault.compute == Compute::fp16 ? at::kHalf : activation_dtype(fault.compute);
      EXPECT_THAT(route({.operands = operands, .head_dim = 16}), ElementsAre(fault.successor));
    }
  }
}

TEST_F(Attention, TheStartUpCheckNoticesCudnnReadingMemoryThatItShouldNot) {
  for (const char* fault : {"cudnn_workspace", "cudnn_last_tile"}) {
    start(90);
    simt::pretend_gpu().wrong_call = fault;
    EXPECT_THAT(check_at_start_up(Compute::bf16), IsEmpty());
    EXPECT_THAT(said, ElementsAre(AllOf(StartsWith("cuDNN attention"), HasSubstr("nan")))) << fault;
  }
}

TEST_F(Attention, PlainCoresTakeOverFromWrongTensorCores) {
  simt::pretend_gpu().wrong_tensor_cores = true;
  EXPECT_THAT(check_at_start_up(Compute::bf16, /*softcap=*/true), IsEmpty());
  EXPECT_THAT(said,
              ElementsAre(AllOf(StartsWith("Tensor-core attention"), HasSubstr("CUDA cores takes over"))));
  EXPECT_THAT(route({.operands = kBf16, .head_dim = 16, .softcap = 5}), ElementsAre(kPlainCores));
}

TEST_F(Attention, CudnnMayRefuseInTheMiddleOfARun) {
  for (const at::ScalarType operands : {kBf16, at::kHalf}) {
    for (const std::string call :
         {"cudnn_plan_forward", "cudnn_forward", "cudnn_plan_backward", "cudnn_backward"}) {
      SCOPED_TRACE(call);
      start(90);
      simt::pretend_gpu().refusing_call = call;
      const AttentionSetup setup{.operands = operands, .head_dim = 16, .window = 9, .spare = 8};
      EXPECT_EQ(route(setup),
                (call.ends_with("forward") ? std::vector{kFlash} : std::vector{kCudnn, kFlash}));
      EXPECT_THAT(route(setup), ElementsAre(kFlash));
      EXPECT_THAT(said, ElementsAre(AllOf(StartsWith("cuDNN attention"), HasSubstr("as planted"))));
    }
  }
}

TEST_F(Attention, OurKernelsFinishWhatCudnnBeganWhereFlashCannot) {
  simt::pretend_gpu().refusing_call = "cudnn_plan_backward";
  EXPECT_THAT(route({.operands = kBf16, .heads = 2, .head_dim = 208, .spare = 8}),
              ElementsAre(kCudnn, kTensorCores));
}

TEST_F(Attention, BackwardFollowsForwardWhenTheChoiceHasChanged) {
  const Batch batch({20, 3});
  context.withheld.set(static_cast<size_t>(Shortcut::cudnn_attention));
  const AttentionResult result = forward(batch);
  context.withheld.reset();
  backward(batch, result);
  EXPECT_THAT(launches(), ElementsAre(Pair(kFlash, 2)));
}

}  // namespace
}  // namespace upcast::kernels::checks
