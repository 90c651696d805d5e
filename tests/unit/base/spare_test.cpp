#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "src/base/frozen_base.h"
#include "src/base/save_base.h"
#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

constexpr int64_t kSpare = 64;

class Spare : public WithModelFiles {
 protected:
  // The order of declaration, and so each weight's index.
  enum Index { kNorm, kQ, kK, kV, kConv, kOdd, kLoose, kWide, kNarrow, kExpert };

  NamedTensors tensors_ = {{"norm", normal({10}, 1)},     {"q", normal({13, 24}, 2)},
                           {"k", normal({5, 24}, 3)},     {"v", normal({5, 24}, 4)},
                           {"conv", normal({7, 16}, 5)},  {"odd", normal({8, 12}, 6)},
                           {"loose", normal({8, 8}, 7)},  {"wide", normal({8, 16}, 8)},
                           {"narrow", normal({8, 8}, 9)}, {"experts", normal({2, 6, 8}, 10)}};

  BaseLayout declare(const BaseSource& source, Storage storage) const {
    BaseLayout layout(source, storage);
    const int unit = layout.add_unit("block");
    const auto add = [&](const std::string& name) {
      return layout.add(unit, projection(name, tensors_.at(name).sizes().vec()));
    };
    layout.add(unit, {"norm", {10}});
    layout.fuse(std::array{add("q"), add("k"), add("v")});
    layout.fuse(std::array{layout.add(unit, {"conv", {7, 16}, WeightRole::projection, true})});
    layout.fuse(std::array{add("odd")});
    add("loose");
    layout.fuse(std::array{add("wide"), add("narrow")});
    layout.fuse(std::array{layout.add(unit, {"experts", {2, 6, 8}, WeightRole::projection, false, 1})});
    return layout;
  }

  static std::vector<int> with_room(const BaseLayout& layout) {
    std::vector<int> indices;
    for (const int index : layout.unit_weights(0)) {
      if (layout.weights()[index].spare > 0) indices.push_back(index);
    }
    return indices;
  }
};

TEST_F(Spare, AGroupIsOneBlockWithZerosAroundIt) {
  const BaseLayout layout = declare(model(tensors_), Storage::bf16).with_spare(kSpare, at::kBFloat16);
  const auto group = dist::make_world(lone_job(), at::kCPU);
  FrozenBase base(layout, *group, at::kCPU, kernels::cpu_kernels());
  const UnitView view = base.acquire(0);
  const std::map<int, at::Tensor> blocks = {{kQ, at::cat({tensors_["q"], tensors_["k"], tensors_["v"]})},
                                            {kConv, tensors_["conv"]},
                                            {kExpert, tensors_["experts"][1]}};
  for (const auto& [index, values] : blocks) {
    const kernels::Matrix first = view.matrix({0, index});
    const at::Tensor expected = at::constant_pad_nd(values.to(at::kBFloat16), {0, kSpare, 0, kSpare});
    EXPECT_EQ(first.spare, kSpare);
    EXPECT_EQ(first.data.strides(), expected.strides());
    EXPECT_EQ(layout.weights()[index].offset % 256, 0);
    EXPECT_TRUE(first.data.as_strided(expected.sizes(), expected.strides()).equal(expected));
  }
  for (const int index : layout.unit_weights(0)) {
    EXPECT_TRUE(view.tensor({0, index}).to(at::kFloat).equal(layout.read(WeightId{0, index}))) << index;
  }
}

TEST_F(Spare, OnlyPlainAlignedGroupsOfTheDtypeGetRoom) {
  const BaseSource source = model(tensors_);
  const BaseLayout plain = declare(source, Storage::bf16);
  const BaseLayout roomy = plain.with_spare(kSpare, at::kBFloat16);
  EXPECT_THAT(with_room(roomy), ::testing::ElementsAre(kQ, kK, kV, kConv, kExpert));
  EXPECT_EQ(roomy.with_spare(0, at::kBFloat16).unit_sizes(), plain.unit_sizes());
  EXPECT_EQ(plain.with_spare(kSpare, at::kHalf).unit_sizes(), plain.unit_sizes());
  EXPECT_EQ(with_room(plain.with_storage(Storage::fp16).with_spare(kSpare, at::kHalf)), with_room(roomy));
  EXPECT_THAT(with_room(declare(source, Storage::fp8_e4m3).with_spare(kSpare, at::kFloat8_e4m3fn)),
              ::testing::IsEmpty());
}

TEST_F(Spare, BytesDependNeitherOnTheCutNorOnASavedBase) {
  for (const auto& [storage, dtype] :
       {std::pair(Storage::automatic, at::kFloat), {Storage::fp16, at::kHalf}}) {
    const BaseLayout layout = declare(model(tensors_), storage).with_spare(kSpare, dtype);
    const at::Tensor whole = unit_bytes(layout, 0, 1 << 30);
    for (const int64_t piece : {7, 333}) EXPECT_TRUE(unit_bytes(layout, 0, piece).equal(whole)) << piece;

    save_base(lone_job(), at::kCPU, kernels::cpu_kernels(), layout, root_ / "base", {"f"});
    const BaseLayout saved = declare(BaseSource::from_saved(root_ / "base"), storage);
    EXPECT_TRUE(unit_bytes(saved.with_spare(kSpare, dtype), 0, 333).equal(whole));
    EXPECT_TRUE(unit_bytes(saved, 0, 333).equal(unit_bytes(layout.with_spare(0, dtype), 0, 1 << 30)));
  }
}

TEST_F(Spare, AGroupIsConsecutiveFrozenProjections) {
  BaseLayout layout = declare(model(tensors_), Storage::automatic);
  EXPECT_THROW(layout.fuse(std::array{WeightId{0, kNorm}}), c10::Error);
  EXPECT_THROW(layout.fuse(std::array{WeightId{0, kK}}), c10::Error);
  const WeightId added = layout.add(0, projection("loose", {8, 8}));
  EXPECT_THROW(layout.fuse(std::array{WeightId{0, kLoose}, added}), c10::Error);
  layout.fuse(std::array{added, layout.add_replaced(projection("narrow", {8, 8}))});
  EXPECT_EQ(layout.with_spare(kSpare, at::kFloat).weight(added).spare, 0);
}

}  // namespace
}  // namespace upcast::testing
