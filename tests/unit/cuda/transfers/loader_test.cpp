// Loading onto the simulated GPU, whose copy stream lags, gives the bytes of loading on the CPU.
#include "src/base/loader.h"

#include <ATen/Parallel.h>

#include "dist/sharded_buffers.h"
#include "src/base/save_base.h"
#include "tests/unit/base/model_files.h"
#include "tests/unit/cuda/simulator/pretend_gpu.h"
#include "tests/unit/cuda/simulator/simt.h"
#include "tests/unit/device/host_backed_device.h"

namespace upcast::testing {
namespace {

using host_backed::kDevice;

constexpr std::array kStorages = {Storage::automatic, Storage::fp16, Storage::fp8_e4m3, Storage::fp8_e5m2,
                                  Storage::nf4};

class DeviceLoading : public WithModelFiles {
 protected:
  DeviceLoading() { simt::pretend_gpu().device = kDevice; }

  NamedTensors tensors_ = {{"norm", normal({10}, 1)},
                           {"q", normal({131, 259}, 2).to(at::kBFloat16)},
                           {"conv", normal({24, 72}, 3).to(at::kHalf)},
                           {"experts", normal({3, 40, 48}, 4)},
                           {"scaled", normal({130, 20}, 5).to(at::kFloat8_e4m3fn)},
                           {"scaled_scale_inv", normal({2, 1}, 6).exp()},
                           {"unscaled", normal({9, 7}, 7).to(at::kFloat8_e5m2)}};

  static BaseLayout declare(const BaseSource& source, Storage storage) {
    BaseLayout layout(source, storage);
    const int block = layout.add_unit("block");
    layout.add(block, projection("q", {131, 259}));
    layout.add(block, {"norm", {10}});
    layout.fuse(std::array{layout.add(block, {"conv", {24, 72}, WeightRole::projection, true})});
    for (int expert = 0; expert < 3; ++expert) {
      layout.add(block, {"experts", {3, 40, 48}, WeightRole::projection, false, expert});
    }
    const int narrow = layout.add_unit("stored in fp8");
    layout.add(narrow, projection("scaled", {130, 20}));
    layout.add(narrow, {"unscaled", {9, 7}, WeightRole::projection, true});
    return layout.with_spare(64, at::kHalf);
  }

  // Each rank's part through a loader of its own.
  static void expect_the_cpus_bytes(const BaseLayout& layout, int ranks, int64_t buffer_bytes) {
    for (int rank = 0; rank < ranks; ++rank) {
      Loader loader(layout, kDevice, kernels::cuda_kernels(), buffer_bytes);
      for (int unit = 0; unit < layout.units(); ++unit) {
        const at::Tensor expected = unit_bytes(layout, unit, 1 << 30);
        const dist::Shard shard = dist::shard_of(expected.numel(), rank, ranks);
        const at::Tensor part = at::full({shard.bytes}, 0xAB, at::kByte).to(kDevice);
        loader.load(unit, shard.offset, part);
        EXPECT_TRUE(part.cpu().equal(expected.narrow(0, shard.offset, shard.bytes)))
            << choice_name(layout.storage()) << ", unit " << unit << ", rank " << rank << " of " << ranks;
      }
    }
  }
};

TEST_F(DeviceLoading, EveryStorageHasTheCpusBytesOnOneRankAndOnThree) {
  const BaseSource source = model(tensors_);
  for (const Storage storage : kStorages) {
    const int64_t launches = simt::launch_count();
    expect_the_cpus_bytes(declare(source, storage), 1, Uploader::kBufferBytes);
    expect_the_cpus_bytes(declare(source, storage), 3, 1001);
    EXPECT_EQ(simt::launch_count() > launches, storage != Storage::automatic && storage != Storage::fp16);
  }
}

TEST_F(DeviceLoading, ThreadsShareALargeRead) {
  at::set_num_threads(3);
  const BaseSource source = model({{"w", normal({1501, 1000}, 1)}});
  for (const Storage storage : {Storage::automatic, Storage::bf16}) {
    BaseLayout layout(source, storage);
    layout.fuse(std::array{layout.add(layout.add_unit("block"), projection("w", {1501, 1000}))});
    expect_the_cpus_bytes(layout.with_spare(64, at::kBFloat16), 1, Uploader::kBufferBytes);
  }
}

TEST_F(DeviceLoading, ASavedBaseIsQuantisedOnTheDeviceAndThenOnlyCopied) {
  const BaseLayout layout = declare(model(tensors_), Storage::nf4);
  const int64_t before = simt::launch_count();
  save_base(lone_job(), kDevice, kernels::cuda_kernels(), layout, root_ / "base", {"f"});
  const int64_t after = simt::launch_count();
  EXPECT_EQ(after - before, 7 * 3 + 2) << "three launches for each matrix, and two are widened first";

  const BaseLayout saved = declare(BaseSource::from_saved(root_ / "base"), Storage::nf4);
  for (const int unit : {0, 1}) {
    EXPECT_TRUE(unit_bytes(saved, unit, 1 << 30).equal(unit_bytes(layout, unit, 1 << 30)));
  }
  expect_the_cpus_bytes(saved, 3, 4096);
  EXPECT_EQ(simt::launch_count(), after);
}

TEST_F(DeviceLoading, AnErrorInReadingIsTheCallers) {
  const auto load = [](const BaseLayout& layout) {
    Loader(layout, kDevice, kernels::cuda_kernels(), 5 << 20)
        .load(0, 0, at::full({layout.unit_sizes()[0]}, 0, at::kByte).to(kDevice));
  };
  at::set_num_threads(3);
  const at::Tensor values = normal({3000, 1000}, 1);
  values[2000][0].fill_(7e4);
  BaseLayout layout(model({{"w", values}}), Storage::fp16);
  layout.add(layout.add_unit("block"), projection("w", {3000, 1000}));
  expect_refusal([&] { load(layout); }, "fp16 cannot hold the value 70000 in w");

  fs::resize_file(layout.source().folder() / "model.safetensors", 8 << 20);
  expect_refusal([&] { load(layout.with_storage(Storage::nf4)); }, "model.safetensors");
}

}  // namespace
}  // namespace upcast::testing
