#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "src/base/frozen_base.h"
#include "src/base/save_base.h"
#include "src/base/weight_reader.h"
#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

constexpr std::array kStorages = {Storage::automatic, Storage::fp32,     Storage::bf16, Storage::fp16,
                                  Storage::fp8_e4m3,  Storage::fp8_e5m2, Storage::nf4};

class Loading : public WithModelFiles {
 protected:
  NamedTensors tensors_ = {{"table.weight", normal({37, 10}, 1).to(at::kBFloat16)},
                           {"norm.weight", normal({10}, 2)},
                           {"q.weight", normal({131, 259}, 3).to(at::kBFloat16)},
                           {"conv.weight", normal({24, 72}, 4).to(at::kHalf)},
                           {"experts", normal({3, 40, 48}, 5)},
                           {"unused", normal({7}, 6)}};

  static BaseLayout declare(const BaseSource& source, Storage storage) {
    BaseLayout layout(source, storage);
    const int tables = layout.add_unit("tables");
    layout.add(tables, {.name = "model.table.weight", .shape = {37, 10}, .row_count = 30});
    layout.add(tables, {.name = "model.table.weight", .shape = {37, 10}, .first_row = 30, .row_count = 11});
    const int block = layout.add_unit("block");
    layout.add(block, {"model.norm.weight", {10}});
    layout.add(block, projection("model.q.weight", {131, 259}));
    layout.add(block, {"model.conv.weight", {24, 72}, WeightRole::projection, true});
    for (int expert = 0; expert < 3; ++expert) {
      layout.add(block, {"experts", {3, 40, 48}, WeightRole::projection, false, expert});
    }
    return layout;
  }
};

TEST_F(Loading, BytesDoNotDependOnHowAUnitIsCut) {
  const BaseSource source = model(tensors_);
  for (const Storage storage : kStorages) {
    const BaseLayout layout = declare(source, storage);
    EXPECT_TRUE(unit_bytes(layout, 0, 1 << 30).equal(unit_bytes(layout, 0, 33))) << choice_name(storage);
    EXPECT_TRUE(unit_bytes(layout, 1, 1 << 30).equal(unit_bytes(layout, 1, 9001))) << choice_name(storage);
  }
}

TEST_F(Loading, ViewsHoldWhatReadGives) {
  const BaseSource source = model(tensors_);
  const auto group = dist::make_world(lone_job(), at::kCPU);
  for (const Storage storage : kStorages) {
    const BaseLayout layout = declare(source, storage);
    FrozenBase base(layout, *group, at::kCPU, kernels::cpu_kernels());
    for (int unit = 0; unit < layout.units(); ++unit) {
      const UnitView view = base.acquire(unit);
      for (const int index : layout.unit_weights(unit)) {
        const Weight& weight = layout.weights()[index];
        const kernels::Matrix matrix = view.matrix({unit, index});
        const at::Tensor values = decode(matrix);
        const at::Tensor read = layout.read(WeightId{unit, index});
        EXPECT_EQ(weight.offset % 256, 0);
        EXPECT_TRUE((matrix.transposed == weight.request.transposed ? values.view(read.sizes()) : values.t())
                        .equal(read));
        if (weight.request.role == WeightRole::other) {
          EXPECT_TRUE(view.tensor({unit, index}).to(at::kFloat).equal(read));
        }
      }
    }
  }
}

TEST_F(Loading, OnlyProjectionsAreQuantised) {
  const BaseLayout layout = declare(model(tensors_), Storage::nf4);
  const at::Tensor table = tensors_["table.weight"].to(at::kFloat);
  EXPECT_TRUE(layout.read(WeightId{0, 1}).equal(at::cat({table.slice(0, 30), at::zeros({4, 10})})));
  EXPECT_TRUE(layout.read(WeightId{1, 2}).equal(tensors_["norm.weight"]));
  EXPECT_NEAR(relative_error(layout.read(WeightId{1, 4}), tensors_["conv.weight"].to(at::kFloat)), 0.09,
              0.01);
  EXPECT_NEAR(relative_error(layout.read(WeightId{1, 7}), tensors_["experts"][2]), 0.09, 0.01);
  EXPECT_THAT(layout.bytes_by_format(),
              ::testing::ElementsAre(::testing::Pair("bf16", 41 * 10 * 2), ::testing::Pair("fp32", 40),
                                     ::testing::Key("nf4")));
}

TEST_F(Loading, WideningChangesNoBits) {
  const BaseSource source = model(tensors_);
  for (const Storage storage : kStorages) {
    EXPECT_EQ(declare(source, storage).changes_bits(),
              storage != Storage::automatic && storage != Storage::fp32);
  }
}

TEST_F(Loading, AConfigAloneGivesTheSizes) {
  for (auto& [name, tensor] : tensors_) tensor = tensor.to(at::kBFloat16);
  const BaseSource source = model(tensors_, {{"torch_dtype", "bfloat16"}});
  for (const Storage storage : kStorages) {
    EXPECT_EQ(declare(BaseSource::from_config(source.folder()), storage).unit_sizes(),
              declare(source, storage).unit_sizes());
  }
}

TEST_F(Loading, AWeightThatDoesNotFitTheConfigIsNamed) {
  tensors_["ints"] = at::zeros({4, 4}, at::kChar);
  const BaseLayout layout(model(tensors_), Storage::automatic);
  expect_refusal([&] { layout.read({"model.k.weight", {4, 4}}); }, "no tensor model.k.weight");
  expect_refusal([&] { layout.read({"q.weight", {259, 131}}); },
                 "has shape [131, 259], but config.json implies [259, 131]");
  expect_refusal([&] { layout.read({"ints", {4, 4}}); }, "tensor ints is I8");
}

TEST_F(Loading, NarrowingRefusesAnOverflowButPassesWhatWasNotFinite) {
  const BaseLayout layout(model({{"large", at::full({3}, 7e4F)}, {"infinite", at::full({3}, INFINITY)}}),
                          Storage::fp16);
  expect_refusal([&] { layout.read({"large", {3}}); }, "fp16 cannot hold the value 70000 in large");
  EXPECT_TRUE(layout.read({"infinite", {3}}).isinf().all().item<bool>());
}

TEST_F(Loading, Fp8BlocksComeFromTheConfigAndNotFromTheScalesShape) {
  const at::Tensor codes = normal({2, 10, 20}, 7).to(at::kFloat8_e4m3fn);
  const at::Tensor scales = normal({2, 2, 2}, 8).exp();
  const BaseLayout layout(model({{"w", codes}, {"w_scale_inv", scales}}, fp8_config({8, 16})),
                          Storage::automatic);
  const at::Tensor spread =
      scales[1].repeat_interleave(8, 0).repeat_interleave(16, 1).slice(0, 0, 10).slice(1, 0, 20);
  EXPECT_TRUE(layout.read({"w", {2, 10, 20}, WeightRole::projection, false, 1})
                  .equal(codes[1].to(at::kFloat).mul(spread)));
}

TEST_F(Loading, AQuantisedTableIsDecodedSliceBySlice) {
  const at::Tensor codes = normal({10, 20}, 7).to(at::kFloat8_e4m3fn);
  const at::Tensor scales = normal({10, 1}, 8).exp();
  const BaseLayout layout(model({{"w", codes}, {"w_scale", scales}}), Storage::automatic);
  const at::Tensor expected = at::cat({codes.to(at::kFloat).mul(scales).slice(0, 6), at::zeros({2, 20})});
  EXPECT_TRUE(layout.read({.name = "w", .shape = {10, 20}, .first_row = 6, .row_count = 6}).equal(expected));
}

TEST_F(Loading, Fp8WithMissingOrMisshapenScalesIsRefused) {
  const at::Tensor codes = normal({10, 20}, 7).to(at::kFloat8_e4m3fn);
  const BaseSource source =
      model({{"a", codes}, {"b", codes}, {"b_scale_inv", at::zeros({2, 3})}}, fp8_config({8, 16}));
  expect_refusal([&] { source.shape("a"); }, "neither a_scale_inv nor a_scale");
  expect_refusal([&] { source.shape("b"); }, "b_scale_inv has shape [2, 3]");
}

TEST(QuantisationConfig, WhatCannotBeReadIsRefusedByName) {
  const std::string tensors = R"("quant_method": "compressed-tensors", "format": "float-quantized", )";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("quant_method": "gptq")", R"(quant_method is "gptq")"},
      {R"("quant_method": "bitsandbytes", "load_in_8bit": true)", "load_in_8bit is true"},
      {R"("quant_method": "bitsandbytes", "load_in_4bit": true)", R"(bnb_4bit_quant_type is "fp4")"},
      {R"("quant_method": "fp8", "weight_block_size": [128, 0])", "weight_block_size is [128,0]"},
      {R"("quant_method": "fp8", "fmt": "e4m3fnuz")", "fmt is"},
      {R"("quant_method": "compressed-tensors", "format": "marlin-24")", "format is"},
      {tensors + R"("config_groups": {"g": {"weights": {"type": "int"}}})", "config_groups.g.weights.type"},
      {tensors + R"("config_groups": {"g": {"weights": {"type": "float", "symmetric": false}}})",
       "symmetric"},
      {tensors + R"("config_groups": {"g": {"weights": {"type": "float", "strategy": "group"}}})",
       "strategy"},
      {tensors + R"("transform_config": {"config_groups": {}})", "transform_config"},
      {tensors + R"("config_groups": 3)", "config_groups is 3, but must be an object"},
  };
  for (const auto& [fields, words] : cases) {
    const Json config = {{"quantization_config", Json::parse("{" + fields + "}")}};
    expect_refusal([&] { read_quantisation_config(config, "config.json"); }, words);
  }
}

TEST_F(Loading, ASavedBaseStandsInForTheFolder) {
  for (const Storage storage : kStorages) {
    const BaseLayout layout = declare(model(tensors_), storage);
    const std::string fingerprint = layout.source().fingerprint();
    save_base(lone_job(), at::kCPU, kernels::cpu_kernels(), layout, root_ / "base", {fingerprint});
    const BaseLayout saved = declare(BaseSource::from_saved(root_ / "base"), storage);
    EXPECT_EQ(saved.source().fingerprint(), fingerprint);
    EXPECT_TRUE(saved.source().tensors().read("unused").equal(tensors_["unused"]));
    for (const int unit : {0, 1}) {
      EXPECT_TRUE(unit_bytes(saved, unit, 9001).equal(unit_bytes(layout, unit, 1 << 30)))
          << choice_name(storage);
    }
  }
  const BaseLayout original = declare(BaseSource::from_saved(root_ / "base"), Storage::automatic);
  expect_refusal([&] { original.read(WeightId{1, 3}); }, "only as it was trained against, in nf4");
}

TEST_F(Loading, ASavedBaseIsWrittenOnceAndAFlippedBitIsNoticed) {
  const BaseLayout layout = declare(model(tensors_), Storage::automatic);
  save_base(lone_job(), at::kCPU, kernels::cpu_kernels(), layout, root_ / "base", {"f"});
  const fs::path file = root_ / "base" / "rank-00000.h5";
  std::string bytes = read_file(file, 1 << 30);
  const std::span<std::byte> known = tensor_bytes(tensors_["q.weight"]).first(64);
  bytes.at(bytes.find(std::string_view(reinterpret_cast<const char*>(known.data()), known.size()))) ^= 1;
  write_file(file, bytes);

  save_base(lone_job(), at::kCPU, kernels::cpu_kernels(), layout, root_ / "base", {"f"});
  const BaseLayout saved = declare(BaseSource::from_saved(root_ / "base"), Storage::automatic);
  expect_refusal([&] { saved.read(WeightId{1, 3}); }, "q.weight does not match its checksum");
}

TEST_F(Loading, ASavedBaseThatIsSetAsideStaysReadable) {
  const auto save = [&](Storage storage) {
    save_base(lone_job(), at::kCPU, kernels::cpu_kernels(), declare(model(tensors_), storage), root_ / "base",
              {"f"});
  };
  save(Storage::automatic);
  const BaseSource first = BaseSource::from_saved(root_ / "base");
  save(Storage::nf4);
  EXPECT_TRUE(first.tensors().read("q.weight").equal(tensors_["q.weight"]));
}

TEST_F(Loading, ASavedBaseThatLacksAFileIsRefusedBeforeAnyRead) {
  save_base(lone_job(), at::kCPU, kernels::cpu_kernels(), declare(model(tensors_), Storage::automatic),
            root_ / "base", {"f"});
  fs::remove(root_ / "base" / "rank-00000.h5");
  expect_refusal([&] { BaseSource::from_saved(root_ / "base"); }, "rank-00000.h5 is missing");
}

}  // namespace
}  // namespace upcast::testing
