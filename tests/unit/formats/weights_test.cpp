// safetensors files, model folders and HDF5.
#include <ATen/ops/arange.h>
#include <sys/resource.h>

#include "src/formats/hdf5.h"
#include "src/formats/model_folder.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

NamedTensors sample() {
  const at::Tensor values = at::arange(24, at::kFloat);
  return {{"bytes", values.slice(0, 0, 3).to(at::kByte)},
          {"empty", values.slice(0, 0, 0).view({0, 4})},
          {"half", values.view({4, 6}).t().to(at::kBFloat16)},
          {"scalar", values[5]},
          {"wide", values.view({2, 3, 4})}};
}

void write_model(const fs::path& folder, const NamedTensors& tensors, int64_t shard_bytes) {
  make_folders(folder);
  write_file(folder / "config.json", "{}");
  std::vector<TensorInfo> infos;
  for (const auto& [name, tensor] : tensors)
    infos.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  ModelWeightsWriter writer(folder, infos, shard_bytes);
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor);
  writer.finish();
}

std::string with_length(const std::string& header, size_t data_bytes, uint64_t length = 0) {
  if (length == 0) length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\0');
}

TEST(ModelFolder, ReadsBackSingleAndSharded) {
  const ScratchFolder folder;
  for (const int64_t shard_bytes : {1000, 50}) {
    const fs::path path = folder / std::to_string(shard_bytes);
    write_model(path, sample(), shard_bytes);
    EXPECT_EQ(fs::exists(path / "model.safetensors.index.json"), shard_bytes == 50);
    const ModelFolder model(path);
    ASSERT_EQ(model.tensors().size(), 5);
    for (const auto& [name, tensor] : sample()) EXPECT_TRUE(model.read(name).equal(tensor)) << name;
    std::array<float, 2> part = {};
    model.read("wide", 40, std::as_writable_bytes(std::span(part)));
    EXPECT_THAT(part, ElementsAre(10, 11));
    EXPECT_THROW(model.read("wide", 92, std::as_writable_bytes(std::span(part))), std::out_of_range);
  }
}

TEST(ModelFolder, HasMoreShardsThanMayBeOpen) {
  const ScratchFolder folder;
  NamedTensors tensors;
  for (int i = 0; i < 100; ++i) tensors[fmt::format("t{:02}", i)] = at::arange(4, at::kFloat).add(i);
  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit low{48, usual.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &low), 0);
  EXPECT_NO_THROW({
    write_model(folder.path(), tensors, 16);
    const ModelFolder model(folder.path());
    for (const auto& entry : tensors) EXPECT_TRUE(model.read(entry.first).equal(entry.second));
    fs::last_write_time(folder / "model-00100-of-00100.safetensors",
                        fs::file_time_type::clock::now() + std::chrono::hours(1));
    EXPECT_THAT(refusal([&] { model.read("t99"); }), HasSubstr("changed while it was in use"));
  });
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &usual), 0);
}

TEST(ModelFolder, TheFingerprintIsOfContentsAlone) {
  const ScratchFolder folder;
  NamedTensors tensors = sample();
  write_model(folder / "one", tensors, 1000);
  write_model(folder / "many", tensors, 50);
  tensors["wide"][1][1][1].add_(1e-5);
  write_model(folder / "changed", tensors, 1000);
  const std::string fingerprint = weights_fingerprint(ModelFolder(folder / "one"));
  EXPECT_EQ(weights_fingerprint(ModelFolder(folder / "many")), fingerprint);
  EXPECT_NE(weights_fingerprint(ModelFolder(folder / "changed")), fingerprint);
}

TEST(ModelFolder, TheFingerprintCoversTheConfigsValues) {
  const ScratchFolder folder;
  write_model(folder.path(), sample(), 1000);
  const auto with = [&](const char* text) {
    return model_fingerprint(Json::parse(text), ModelFolder(folder.path()));
  };
  const std::string fingerprint = with(R"({"a": 1, "rope": {"theta": 1e4}})");
  EXPECT_EQ(with(R"({"rope": {"theta": 10000}, "a": 1.0, "_name_or_path": "/x"})"), fingerprint);
  EXPECT_NE(with(R"({"a": 1, "rope": {"theta": 1e5}})"), fingerprint);
}

TEST(ModelFolder, AHugeModelIsSampledToItsLastByte) {
  struct Huge : TensorSource {
    std::vector<TensorInfo> infos = {{"a", at::kByte, {int64_t{1} << 38}}};
    std::byte last{};
    mutable int64_t bytes_read = 0;
    std::string location() const override { return "huge"; }
    const std::vector<TensorInfo>& tensors() const override { return infos; }
    void read_range(size_t, int64_t offset, std::span<std::byte> out) const override {
      bytes_read += std::ssize(out);
      if (offset + std::ssize(out) == infos[0].bytes()) out.back() = last;
    }
  } model;
  const std::string before = weights_fingerprint(model);
  EXPECT_EQ(model.bytes_read, 64 << 20);
  model.last = std::byte{1};
  EXPECT_NE(weights_fingerprint(model), before);
}

TEST(Safetensors, AnUnfinishedTensorIsNoticed) {
  const ScratchFolder folder;
  SafetensorsWriter writer(folder / "file", {{"a", at::kFloat, {2}}});
  writer.write("a", 4, tensor_bytes(at::arange(1, at::kFloat)));
  EXPECT_THROW(writer.finish(), std::logic_error);
}

TEST(Safetensors, LyingHeadersAreRefused) {
  const auto entry = [](const char* dtype, const char* shape, const char* offsets) {
    return fmt::format(R"({{"dtype":"{}","shape":{},"data_offsets":{}}})", dtype, shape, offsets);
  };
  const std::string first = R"({"a":)" + entry("F32", "[2]", "[0,8]");
  const auto alone = [&](const char* dtype, const char* shape, const char* offsets) {
    return with_length(R"({"a":)" + entry(dtype, shape, offsets) + "}", 8);
  };
  const std::pair<std::string, const char*> cases[] = {
      {"", "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"},
      {"<!DOCTYPE html><html>", "not a safetensors file"},
      {with_length("{}", 0, 99'000'000), "truncated"},
      {with_length("{}", 0, ~uint64_t{0}), "over the limit"},
      {with_length("{", 0), "not valid JSON"},
      {with_length("[]", 0), "not a JSON object"},
      {with_length(R"({"a":1})", 0), "needs a dtype and a shape"},
      {with_length(first + "}", 7), "truncated"},
      {with_length(first + "}", 9), "after its last tensor"},
      {with_length(first + R"(,"a":1})", 8), "twice"},
      {with_length(first + R"(,"b":)" + entry("F32", "[2]", "[4,12]") + "}", 12), "overlap"},
      {with_length(first + R"(,"b":)" + entry("F32", "[1]", "[12,16]") + "}", 16), "gap"},
      {alone("F4", "[2]", "[0,8]"), "the dtype \"F4\""},
      {alone("F32", "[3]", "[0,8]"), "takes 12 bytes"},
      {alone("F32", "[-1,-2]", "[0,8]"), "impossible shape"},
      {alone("F32", "[4294967296,4294967296]", "[0,0]"), "impossible shape"},
      {alone("F32", "[2]", "[-8,0]"), "impossible data_offsets"},
  };
  const ScratchFolder folder;
  for (const auto& [bytes, expected] : cases) {
    const fs::path file = folder.write("bad.safetensors", bytes);
    EXPECT_THAT(refusal([&] { const SafetensorsFile opened(file); }),
                AllOf(HasSubstr("bad.safetensors"), HasSubstr(expected)));
  }
}

TEST(ModelFolder, IncompleteFoldersAreExplained) {
  const ScratchFolder folder;
  const auto problem = [&] { return refusal([&] { const ModelFolder model(folder.path()); }); };
  const auto index = [&](const std::string& file) {
    folder.write("model.safetensors.index.json", Json{{"weight_map", {{"lost", file}}}}.dump());
  };
  EXPECT_THAT(problem(), HasSubstr("no config.json"));
  folder.write("adapter_config.json", "{}");
  EXPECT_THAT(problem(), HasSubstr("is an adapter"));
  folder.write("config.json", "{}");
  EXPECT_THAT(problem(), HasSubstr("has no weights"));
  folder.write("pytorch_model.bin", "");
  EXPECT_THAT(problem(), HasSubstr("save_pretrained"));
  for (const char* outside : {"../x.safetensors", "/x.safetensors", "a/../../x"}) {
    index(outside);
    EXPECT_THAT(problem(), HasSubstr("outside the model's folder"));
  }
  index("shard.safetensors");
  EXPECT_THAT(problem(), HasSubstr("missing the shard shard.safetensors"));
  write_safetensors(folder / "shard.safetensors", sample());
  EXPECT_THAT(problem(), HasSubstr("lacks the tensor \"lost\""));
}

TEST(Hdf5, KeepsTypesAndAttributes) {
  const ScratchFolder folder;
  const at::ScalarType dtypes[] = {at::kFloat, at::kBFloat16, at::kHalf, at::kByte, at::kLong};
  Hdf5File out = Hdf5File::in_memory();
  out.set_attribute("none", std::vector<int64_t>{});
  for (const at::ScalarType dtype : dtypes) {
    Hdf5Dataset dataset = out.create_dataset(fmt::format("group/{}", dtype_name(dtype)), dtype, 8);
    dataset.write(0, tensor_bytes(at::arange(8).to(dtype)));
    dataset.set_attribute("shape", std::vector<int64_t>{2, 4});
  }
  const Hdf5File in = Hdf5File::open(folder.write("file.h5", out.image()));
  EXPECT_THAT(in.integers_attribute("none"), ElementsAre());
  for (const at::ScalarType dtype : dtypes) {
    const Hdf5Dataset dataset = in.dataset(fmt::format("group/{}", dtype_name(dtype)));
    EXPECT_EQ(dataset.dtype(), dtype);
    EXPECT_THAT(dataset.read<double>(5, 3), ElementsAre(5, 6, 7));
    EXPECT_THAT(dataset.integers_attribute("shape"), ElementsAre(2, 4));
    EXPECT_THAT(refusal([&] { dataset.read<double>(5, 4); }), HasSubstr("has 8 elements"));
  }
  EXPECT_THAT(refusal([&] { Hdf5File::open(folder.write("bad.h5", "text")); }), HasSubstr("bad.h5 as HDF5"));
}

TEST(Hdf5, WorksAfterAFailedWrite) {
  const ScratchFolder folder;
  const auto save = [&](const char* name) {
    Hdf5File file = Hdf5File::create(folder / name);
    file.create_dataset("a", at::kLong, 10'000).write(0, tensor_bytes(at::arange(10'000)));
    file.finish();
  };
  {
    const FileSizeLimit limit(20'000);
    EXPECT_THAT(refusal<SystemError>([&] { save("first.h5"); }), HasSubstr("first.h5: File too large"));
  }
  save("second.h5");
  EXPECT_THAT(Hdf5File::open(folder / "second.h5").dataset("a").read<int64_t>(9999, 1), ElementsAre(9999));
}

}  // namespace
}  // namespace upcast
