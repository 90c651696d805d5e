#include "src/merge/merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

class Merge : public WithModelFiles {
 protected:
  void SetUp() override {
    WithModelFiles::SetUp();
    options_.settings.output = root_ / "merged";
  }

  BaseSource merge(const BaseLayout& layout, const std::vector<WeightEdit>& weights, ModelEdits edits = {}) {
    edits.weights = weights;
    DraftFolder draft(options_.settings.output);
    report_ =
        merge_model(lone_job(), at::kCPU, kernels::cpu_kernels(), layout, edits, options_, draft.path());
    draft.commit();
    return BaseSource::from_folder(options_.settings.output);
  }

  static WeightEdit adding(WeightId weight, const at::Tensor& delta, const std::string& output_name = "") {
    return {weight, output_name, [delta](const at::Tensor&) { return delta; }};
  }

  static std::vector<std::string> names(const BaseSource& source) {
    std::vector<std::string> all;
    for (const TensorInfo& info : source.tensors().tensors()) all.push_back(info.name);
    return all;
  }

  MergeOptions options_;
  MergeReport report_;
};

TEST_F(Merge, EachTensorKeepsItsDtypeAndItsNameOnDisk) {
  const NamedTensors tensors = {{"q.weight", normal({20, 30}, 1).to(at::kBFloat16)},
                                {"k.weight", normal({20, 30}, 2).to(at::kBFloat16)},
                                {"norm.weight", normal({30}, 3)},
                                {"mask", at::ones({5}, at::kBool)}};
  BaseLayout layout(model(tensors, {{"dtype", "bfloat16"}}), Storage::fp32);
  write_file(layout.source().folder() / "generation_config.json", "{}");
  write_file(layout.source().folder() / "tokenizer.json", "{}");
  const int unit = layout.add_unit("block");
  const WeightId q = layout.add(unit, projection("model.q.weight", {20, 30}));
  layout.add(unit, projection("model.k.weight", {20, 30}));
  const WeightId norm = layout.add_replaced({"model.norm.weight", {30}});
  const at::Tensor delta = normal({20, 30}, 4);

  const BaseSource merged =
      merge(layout, {adding(q, delta), {.weight = norm, .replacement = normal({30}, 5)}});
  EXPECT_EQ(names(merged), names(layout.source()));
  EXPECT_TRUE(
      same_bytes(merged.tensors().read("q.weight"), delta.add(tensors.at("q.weight")).to(at::kBFloat16)));
  EXPECT_TRUE(same_bytes(merged.tensors().read("norm.weight"), normal({30}, 5)));
  for (const char* name : {"k.weight", "mask"})
    EXPECT_TRUE(same_bytes(merged.tensors().read(name), tensors.at(name)));
  EXPECT_EQ(merged.config(), layout.source().config());
  EXPECT_EQ(report_.copied_tensors, 2);
  for (const char* file : {"generation_config.json", "tokenizer.json"}) {
    EXPECT_TRUE(fs::exists(merged.folder() / file)) << file;
  }
}

TEST_F(Merge, ATableGrowsAndItsHeadIsUntiedOverAStaleCopy) {
  const at::Tensor table = normal({10, 4}, 1);
  BaseLayout layout(model({{"embed.weight", table}, {"head.weight", table}, {"copy.weight", table}},
                          {{"vocab_size", 10}, {"tie_word_embeddings", true}}),
                    Storage::automatic);
  const WeightId top =
      layout.add(layout.add_unit("top"), {.name = "embed.weight", .shape = {10, 4}, .row_count = 6});
  const WeightId rest = layout.add(
      layout.add_unit("rest"), {.name = "embed.weight", .shape = {10, 4}, .first_row = 6, .row_count = 6});
  const ModelEdits others{.dropped = {"copy.weight", "absent.weight"},
                          .config_patch = {{"vocab_size", 12}, {"tie_word_embeddings", false}}};
  const at::Tensor ones = at::ones({6, 4});

  const BaseSource merged = merge(layout, {adding(rest, ones), adding(top, ones, "head.weight")}, others);
  const at::Tensor grown = at::cat({table, at::zeros({2, 4})});
  EXPECT_THAT(names(merged), ::testing::ElementsAre("embed.weight", "head.weight"));
  EXPECT_TRUE(merged.tensors().read("embed.weight").equal(grown.add(at::cat({ones.mul(0), ones}))));
  EXPECT_TRUE(merged.tensors().read("head.weight").equal(grown.add(at::cat({ones, ones.mul(0)}))));
  EXPECT_EQ(merged.config(), others.config_patch);
}

TEST_F(Merge, TheBaseIsTheTrainedOneEvenWhereNothingWasAdapted) {
  const at::Tensor weight = normal({20, 64}, 1);
  BaseLayout layout(model({{"w", weight}}), Storage::nf4);
  const WeightId id = layout.add(layout.add_unit("block"), projection("w", {20, 64}));
  EXPECT_TRUE(merge(layout, {}).tensors().read("w").equal(layout.read(id)));
  options_.settings.base = MergeBase::original;
  EXPECT_TRUE(merge(layout, {adding(id, weight)}).tensors().read("w").equal(weight.mul(2)));
}

// Each folder is the source of the next round, so every format is both read and written. Fused experts are
// never quantised, and a transposed weight only to NF4, because transformers would misread them.
TEST_F(Merge, EveryFormatMergesIntoEveryOther) {
  const std::vector<WeightRequest> requests = {projection("q.weight", {256, 64}),
                                               {"conv.weight", {64, 72}, WeightRole::projection, true},
                                               {"experts", {2, 40, 48}, WeightRole::projection, false, 0},
                                               {"experts", {2, 40, 48}, WeightRole::projection, false, 1}};
  const auto declare = [&](const BaseSource& source, Storage storage) {
    BaseLayout layout(source, storage);
    const int unit = layout.add_unit("block");
    for (const WeightRequest& request : requests) layout.add(unit, request);
    return layout;
  };
  const std::map<Storage, double> errors = {{Storage::fp32, 1e-7},     {Storage::bf16, 2e-3},
                                            {Storage::fp16, 3e-4},     {Storage::fp8_e4m3, 0.03},
                                            {Storage::fp8_e5m2, 0.06}, {Storage::nf4, 0.1}};
  const BaseSource plain = model({{"q.weight", normal({256, 64}, 1)},
                                  {"conv.weight", normal({64, 72}, 2)},
                                  {"experts", normal({2, 40, 48}, 3)}});
  for (const auto& [from, unused] : errors) {
    options_.settings.dtype = from;
    options_.settings.output = root_ / choice_name(from);
    const BaseLayout quantised_at_load = declare(plain, from);
    const BaseLayout layout = declare(merge(quantised_at_load, {}), Storage::automatic);
    std::vector<WeightEdit> edits;
    for (const int index : {0, 1, 3})
      edits.push_back(adding({0, index}, normal(requests[index].part_shape(), 9)));
    for (const WeightRequest& request : requests) {
      ASSERT_LT(relative_error(layout.read(request), quantised_at_load.read(request)), 1e-7)
          << choice_name(from);
    }
    for (const Storage to : {Storage::automatic, Storage::fp32, Storage::bf16, Storage::fp16,
                             Storage::fp8_e4m3, Storage::fp8_e5m2, Storage::nf4}) {
      const Storage format = to == Storage::automatic ? from : to;
      SCOPED_TRACE(fmt::format("{} to {}", choice_name(from), choice_name(to)));
      options_.settings.dtype = to;
      options_.settings.output = root_ / fmt::format("{}-{}", choice_name(from), choice_name(to));
      const BaseLayout merged = declare(merge(layout, edits), Storage::automatic);
      EXPECT_EQ(merged.source().config().contains("quantization_config"),
                WeightFormat::of(format).quantised());
      if (format == from) {
        EXPECT_EQ(names(merged.source()), names(layout.source()));
        EXPECT_TRUE(merged.read(requests[2]).equal(layout.read(requests[2])));
      }
      for (const WeightEdit& edit : edits) {
        const bool wide = WeightFormat::of(format).quantised() &&
                          (edit.weight.index == 3 || (edit.weight.index == 1 && format != Storage::nf4));
        EXPECT_EQ(merged.weight(edit.weight).format.name(),
                  wide ? precision_name(layout.source().dtype()) : choice_name(format));
        EXPECT_LT(relative_error(merged.read(edit.weight), layout.read(edit.weight).add(edit.delta({}))),
                  errors.at(format));
      }
    }
  }
}

TEST_F(Merge, AFailureLeavesTheEarlierMergeAndNothingElse) {
  const at::Tensor weight = normal({4, 4}, 1);
  BaseLayout layout(model({{"w", weight}}), Storage::automatic);
  const WeightId id = layout.add(layout.add_unit("block"), projection("w", {4, 4}));
  merge(layout, {});
  EXPECT_THROW(merge(layout, {adding(id, at::full_like(weight, NAN))}), NumericalError);
  EXPECT_TRUE(BaseSource::from_folder(root_ / "merged").tensors().read("w").equal(weight));
  EXPECT_EQ(std::distance(fs::directory_iterator(root_), fs::directory_iterator()), 2);
}

}  // namespace
}  // namespace upcast::testing
