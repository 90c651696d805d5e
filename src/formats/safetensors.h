// Reading and writing safetensors files.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "src/formats/tensor_source.h"
#include "src/support/files.h"

namespace upcast {

// The header's "__metadata__". Writers add format: pt, which transformers asks for.
using SafetensorsMetadata = std::map<std::string, std::string>;

// How many of a model's shard files may stay open: a small share of `ulimit -n`. Any further ones are opened
// and closed for each read or write.
size_t most_open_shards();

// The header is checked in full on opening. Any fault is an InputError that names the file and the cause.
class SafetensorsFile final : public TensorSource {
 public:
  explicit SafetensorsFile(const fs::path& path);

  std::string location() const override { return path_.string(); }
  const std::vector<TensorInfo>& tensors() const override { return tensors_; }
  const SafetensorsMetadata& metadata() const { return metadata_; }
  // From now on each read opens the file, and refuses one that has changed.
  void close_between_reads();

 private:
  void read_range(size_t index, int64_t offset, std::span<std::byte> out) const override;

  fs::path path_;
  std::optional<File> file_;
  fs::file_time_type modified_;  // when it was closed
  std::vector<TensorInfo> tensors_;
  std::vector<int64_t> starts_;  // in the file
  SafetensorsMetadata metadata_;
};

// Writes the header at once. Tensors then come in any order, whole or in pieces, each byte once.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, const std::vector<TensorInfo>& tensors,
                    const SafetensorsMetadata& metadata = {});

  void write(const std::string& name, int64_t offset, std::span<const std::byte> bytes);
  void write(const std::string& name, const at::Tensor& tensor);  // on any device; dtype and size must fit
  void finish();                                                  // checks that nothing is missing, and syncs
  void close_between_writes();

 private:
  struct Slot {
    TensorInfo info;
    int64_t start = 0;
    int64_t written = 0;
  };
  Slot& slot(const std::string& name);

  fs::path path_;
  std::optional<File> file_;
  std::map<std::string, Slot> slots_;
};

void write_safetensors(const fs::path& path, const NamedTensors& tensors,
                       const SafetensorsMetadata& metadata = {});

// The weights of a Hugging Face folder: model.safetensors, or numbered shards and their index. Shards are
// filled in the order of `tensors`.
class ModelWeightsWriter {
 public:
  ModelWeightsWriter(const fs::path& folder, const std::vector<TensorInfo>& tensors,
                     int64_t max_shard_bytes = 5'000'000'000);

  void write(const std::string& name, int64_t offset, std::span<const std::byte> bytes);
  void write(const std::string& name, const at::Tensor& tensor);
  void finish();

 private:
  std::vector<SafetensorsWriter> shards_;
  std::map<std::string, size_t> shard_of_;
};

}  // namespace upcast
