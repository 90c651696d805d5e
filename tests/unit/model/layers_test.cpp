// Each layer under each adapter: its backward against autograd, and its stated footprint against its tape.
#include <ATen/TensorOperators.h>
#include <gmock/gmock.h>

#include "src/model/layers/branch.h"
#include "tests/unit/model/support/layer_checks.h"

namespace upcast::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Layer : public ::testing::TestWithParam<LayerCase> {};

TEST_P(Layer, BackwardAgreesWithAutograd) {
  for (const auto& [name, adapter] : adapter_cases(GetParam())) {
    SCOPED_TRACE(name);
    EXPECT_THAT(wrong_gradients(GetParam(), adapter), IsEmpty());
  }
}

TEST_P(Layer, KeepsWhatItsFootprintSays) {
  for (const auto& [name, adapter] : adapter_cases(GetParam())) {
    for (const kernels::Compute compute : {kernels::Compute::fp32, kernels::Compute::bf16}) {
      const KeptBytes kept =
          kept_bytes(GetParam(), adapter, {.kernels = &kernels::cpu_kernels(), .compute = compute});
      EXPECT_EQ(kept.stated, kept.measured) << name << " in " << kernels::activation_dtype(compute);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Layer, ::testing::ValuesIn(layer_cases()),
                         [](const auto& test) { return test.param.name; });

// The smallest of layers: y = x * x. The first one shares its input, and a later one multiplies by that
// instead.
struct ProductSpec {
  bool shares = false;
  bool reads = false;
  float error = 0;  // of its backward
};

class Product : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor other;
  };

 public:
  explicit Product(const ProductSpec& spec) : spec_(spec) {}

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& shared) const override {
    if (spec_.shares) shared.put("factor", x);
    const at::Tensor other = spec_.reads ? shared.get("factor") : x;
    pass.save(Record{x, other});
    return x * other;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy, SharedTensors& gradients) const override {
    const auto [x, other] = pass.restore<Record>();
    if (spec_.reads) gradients.add_gradient("factor", dy * x);
    const at::Tensor dx = dy * other * ((spec_.reads ? 1 : 2) + spec_.error);
    return spec_.shares ? dx + gradients.take_gradient("factor") : dx;
  }

  Footprint footprint(const StagePass& /*pass*/) const override { return {}; }
  bool keeps_input(const StagePass& /*pass*/) const override { return true; }

 private:
  ProductSpec spec_;
};

std::unique_ptr<Branch> make_branch(Builder& /*builder*/, const ProductSpec& spec) {
  return std::make_unique<Product>(spec);
}

TEST(SharedTensors, CarryTheGradientsOfAllTheirReadersBack) {
  const SublayerSpec reader{.branches = {ProductSpec{.reads = true}}, .residual_scale = 0.1F};
  EXPECT_THAT(
      wrong_gradients({"", {{.branches = {ProductSpec{.shares = true}}}, reader, reader}}, no_adapter()),
      IsEmpty());
}

TEST(GradientCheck, FindsAnErrorOfATenthOfAPercent) {
  EXPECT_THAT(wrong_gradients({"", {{.branches = {ProductSpec{}}}}}, no_adapter()), IsEmpty());
  EXPECT_THAT(wrong_gradients({"", {{.branches = {ProductSpec{.error = 0.002F}}}}}, no_adapter()),
              ElementsAre(HasSubstr("the input: off by")));
}

TEST(Tape, NamesARecordThatIsOutOfOrder) {
  Tape tape;
  tape.push(ProductSpec{});
  EXPECT_THAT([&] { tape.pop<Footprint>(); }, ::testing::ThrowsMessage<c10::Error>(::testing::ContainsRegex(
                                                  "expected .*Footprint.*found .*ProductSpec")));
  tape.pop<ProductSpec>();
  EXPECT_THAT([&] { tape.pop<ProductSpec>(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("found nothing")));
}

}  // namespace
}  // namespace upcast::testing
