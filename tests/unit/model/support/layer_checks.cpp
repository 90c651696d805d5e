#include "tests/unit/model/support/layer_checks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "src/model/layers/block.h"
#include "tests/unit/model/support/autograd.h"

namespace upcast::testing {
namespace {

constexpr int64_t kLongest = 32;

at::Tensor normal(at::IntArrayRef shape, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kFloat);
}

// A block of the layer alone, with its weights and one adapter set.
class Fixture {
 public:
  Fixture(const LayerCase& layer, const AdapterConfig& adapter, Pass settings)
      : settings_(std::move(settings)),
        spec_{.hidden = kHidden,
              .transposed_projections = layer.transposed_projections,
              .ropes = {{}},
              .encoder = StackSpec()},
        layout_(BaseSource::without_files(), Storage::automatic) {
    for (int pair = 0; pair < kHeadDim / 2; ++pair)
      spec_.ropes[0].frequencies.push_back(1.0F / static_cast<float>(1 + pair));
    sets_.emplace_back(adapter, 0);
    Builder builder{.spec = spec_, .layout = layout_, .sets = sets_, .unit = layout_.add_unit("block")};
    block_ = make_block(builder, {"block", layer.sublayers, layer.output_scale});
    randomise(parameters(), settings_.dtype());

    layout_ = layout_.with_spare(settings_.spare, settings_.dtype());
    weights_ = {layout_, 0, at::zeros({layout_.unit_sizes()[0]}, at::kByte)};
    for (const int index : layout_.unit_weights(0)) {
      const at::Tensor values = weights_.matrix({0, index}).data;
      values.copy_(normal(values.sizes(), index) * (values.size(0) == 1 ? 1 : 0.2));
    }
    settings_.context = &context_;
    settings_.dropout_key = 7;
  }

  // Two examples of these lengths in the encoder and the decoder, and one of two tokens.
  void pack(size_t first, size_t second, size_t more_in_encoder) {
    const std::vector<int32_t> ids(kLongest);
    std::vector<ExampleView> examples;
    for (const size_t length : {first, size_t{2}, second})
      examples.push_back({std::ssize(examples), std::span(ids).first(length + more_in_encoder),
                          std::span(ids).first(length)});
    batch_ = Packer(spec_, at::kCPU).pack(examples);
  }

  StagePass pass(Tape* tape) const {
    StagePass pass{settings_, &sets_[0], &weights_, &batch_, &batch_.decoder};
    pass.rows = batch_.decoder.rows;
    pass.tape = tape;
    return pass;
  }

  Activations input() const {
    Activations input{.hidden = normal({tokens(), kHidden}, 100),
                      .branch = normal({tokens(), kHidden}, 101).to(settings_.dtype())};
    input.shared.put(kEncoderOutput,
                     normal({batch_.encoder.rows.size(), kHidden}, 102).to(settings_.dtype()));
    input.shared.put(kPositionBias, normal({kHeads, 2 * kLongest - 1}, 103));
    return input;
  }

  int64_t tokens() const { return batch_.decoder.rows.size(); }
  const Stage& block() const { return *block_; }
  Parameters& parameters() { return sets_[0].parameters; }

 private:
  Pass settings_;
  kernels::Context context_;
  ModelSpec spec_;
  BaseLayout layout_;
  std::deque<AdapterSet> sets_;
  std::unique_ptr<Stage> block_;
  UnitView weights_;
  MicroBatch batch_;
};

struct LiveBytes : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*address*/, int64_t change, size_t /*allocated*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    count += change;
  }
  bool memoryProfilingEnabled() const override { return true; }

  int64_t count = 0;
};

}  // namespace

std::vector<std::string> wrong_gradients(const LayerCase& layer, const AdapterConfig& adapter) {
  Fixture fixture(layer, adapter, {.kernels = &kernels::cpu_kernels()});
  fixture.pack(7, 12, 3);
  const at::Tensor d_output = normal({fixture.tokens(), kHidden}, 104);

  Tape tape;
  fixture.block().forward(fixture.pass(&tape), fixture.input());
  Activations gradient = fixture.block().backward(fixture.pass(&tape), {.hidden = d_output.clone()});
  if (!tape.empty()) return {"backward has left a record on the tape"};

  const Activations input = fixture.input();
  input.hidden.set_requires_grad(true);
  for (const char* name : {kEncoderOutput, kPositionBias}) input.shared.get(name).set_requires_grad(true);
  track(fixture.parameters());
  StagePass recorded = fixture.pass(nullptr);
  recorded.kernels = &differentiable_kernels();
  Activations output = fixture.block().forward(recorded, input);
  output.add_branch();
  output.hidden.backward(d_output);

  GradientComparison comparison;
  comparison.add("the input", gradient.hidden, input.hidden.grad());
  for (const char* name : {kEncoderOutput, kPositionBias})
    comparison.add(name, gradient.shared.take_gradient(name), input.shared.get(name).grad());
  comparison.add(fixture.parameters());
  return comparison.differences();
}

KeptBytes kept_bytes(const LayerCase& layer, const AdapterConfig& adapter, const Pass& settings) {
  const auto live = std::make_shared<LiveBytes>();
  const c10::DebugInfoGuard watch(c10::DebugInfoKind::PROFILER_STATE, live);
  Fixture fixture(layer, adapter, settings);
  const auto on_tape = [&](size_t length) {
    fixture.pack(length, length, 0);
    Tape tape;
    Activations input = fixture.input();
    const SharedTensors shared = input.shared;  // they are their makers' to count
    fixture.block().forward(fixture.pass(&tape), std::move(input));
    const int64_t before = live->count;
    tape = {};
    return before - live->count;
  };
  // The difference leaves out what does not grow with the tokens. Libraries pad lengths to multiples of 16.
  const int64_t more = on_tape(21);
  return {fixture.block().footprint(fixture.pass(nullptr)).kept, (more - on_tape(5)) / 32};
}

}  // namespace upcast::testing
