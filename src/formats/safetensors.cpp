#include "src/formats/safetensors.h"

#include <fmt/ranges.h>
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "src/support/error.h"
#include "src/support/json.h"

namespace upcast {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are stored little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr const char* kRemedy = "Download or copy the file again";

std::string read_header(const File& file) {
  const std::string name = file.path().string();
  const int64_t size = file.size();
  std::string start(std::min<int64_t>(size, 64), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  refuse_lfs_pointer(file.path(), start);
  if (size < kLengthBytes) throw InputError("{} is truncated: it has only {} bytes. {}", name, size, kRemedy);

  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    throw InputError("{} is not a safetensors file: it claims a header of {} bytes, over the limit of {}. {}",
                     name, length, kMaxHeaderBytes, kRemedy);
  }
  if (static_cast<int64_t>(length) > size - kLengthBytes) {
    throw InputError("{} is truncated: it claims a header of {} bytes, but has {} in all. {}", name, length,
                     size, kRemedy);
  }
  std::string header(length, '\0');
  file.read(kLengthBytes, std::as_writable_bytes(std::span(header)));
  return header;
}

struct Entry {
  TensorInfo info;
  int64_t begin = 0;  // within the data
};

Entry parse_entry(const std::string& name, const Json& json, const std::string& source) {
  Entry entry{parse_tensor_info(name, json, source)};
  const Json offsets = json.value("data_offsets", Json());
  const auto is_offset = [](const Json& value) {
    return value.is_number_integer() && value.get<int64_t>() >= 0;
  };
  if (!offsets.is_array() || offsets.size() != 2 || !is_offset(offsets[0]) || !is_offset(offsets[1])) {
    throw InputError("{}: tensor {} has the impossible data_offsets {}", source, brief(name), brief(offsets));
  }
  entry.begin = offsets[0].get<int64_t>();
  if (offsets[1].get<int64_t>() - entry.begin != entry.info.bytes()) {
    throw InputError("{}: tensor {} is {} of shape {}, which takes {} bytes, but its data_offsets are {}",
                     source, brief(name), dtype_name(entry.info.dtype), entry.info.shape, entry.info.bytes(),
                     brief(offsets));
  }
  return entry;
}

void check_tiling(std::vector<Entry>& entries, int64_t data_bytes, const std::string& source) {
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.begin, entry.info.bytes()); });
  int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != end) {
      throw InputError("{}: tensor {} starts at offset {}, but the one before it ends at {}: they {}", source,
                       brief(entry.info.name), entry.begin, end,
                       entry.begin < end ? "overlap" : "leave a gap");
    }
    end += entry.info.bytes();
    if (end > data_bytes) {
      throw InputError(
          "{} is truncated: tensor {} ends at offset {}, but there are only {} bytes of data. {}", source,
          brief(entry.info.name), end, data_bytes, kRemedy);
    }
  }
  if (end != data_bytes) {
    throw InputError("{} has {} bytes after its last tensor. {}", source, data_bytes - end, kRemedy);
  }
}

void write_into(const fs::path& path, int64_t offset, std::span<const std::byte> bytes) {
  std::FILE* file = std::fopen(path.c_str(), "r+be");
  bool done = file != nullptr && ::fseeko(file, offset, SEEK_SET) == 0 &&
              std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  if (file != nullptr) done = std::fclose(file) == 0 && done;
  if (!done) throw SystemError("cannot write {}: {}", path.string(), std::generic_category().message(errno));
}

}  // namespace

size_t most_open_shards() {
  constexpr size_t kShare = 16;  // a merge has three models open, and MPI and NCCL need their sockets
  rlimit limit{};
  return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur / kShare : 0;
}

SafetensorsFile::SafetensorsFile(const fs::path& path) : path_(path), file_(File::open(path)) {
  const std::string source = path.string();
  const std::string text = read_header(*file_);
  const Json header = parse_json(text, "the header of " + source);
  if (!header.is_object()) throw InputError("{}: the header is not a JSON object. {}", source, kRemedy);

  std::vector<Entry> entries;
  for (const auto& [name, json] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") {
      entries.push_back(parse_entry(name, json, source));
    } else if (json.is_object()) {
      for (const auto& member : json.items()) {
        if (member.value().is_string()) metadata_[member.key()] = member.value().get<std::string>();
      }
    }
  }
  const int64_t data_start = kLengthBytes + std::ssize(text);
  check_tiling(entries, file_->size() - data_start, source);

  std::ranges::sort(entries, [](const Entry& a, const Entry& b) { return a.info.name < b.info.name; });
  for (Entry& entry : entries) {
    starts_.push_back(data_start + entry.begin);
    tensors_.push_back(std::move(entry.info));
  }
}

void SafetensorsFile::read_range(size_t index, int64_t offset, std::span<std::byte> out) const {
  if (file_) return file_->read(starts_[index] + offset, out);
  File::open(path_).read(starts_[index] + offset, out);
  std::error_code ignored;
  if (fs::last_write_time(path_, ignored) != modified_)
    throw InputError("{} changed while it was in use. Run the command again", path_.string());
}

void SafetensorsFile::close_between_reads() {
  modified_ = fs::last_write_time(path_);
  file_.reset();
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const std::vector<TensorInfo>& tensors,
                                     const SafetensorsMetadata& metadata)
    : path_(path), file_(File::create(path)) {
  // The widest types go first, so that every tensor is aligned for readers that map the file.
  std::vector<TensorInfo> ordered = tensors;
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const TensorInfo& info) { return c10::elementSize(info.dtype); });
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (const auto& [key, value] : metadata) header["__metadata__"][key] = value;
  int64_t end = 0;
  for (const TensorInfo& info : ordered) {
    if (!slots_.emplace(info.name, Slot{info, end}).second)
      throw std::logic_error(info.name + " is listed twice");
    append_member(header, info.name,
                  {{"dtype", dtype_name(info.dtype)},
                   {"shape", info.shape},
                   {"data_offsets", {end, end + info.bytes()}}});
    end += info.bytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const int64_t length = std::ssize(text);
  file_->write(0, std::as_bytes(std::span(&length, 1)));
  file_->write(kLengthBytes, std::as_bytes(std::span(text)));
  for (auto& [name, place] : slots_) place.start += kLengthBytes + length;
}

SafetensorsWriter::Slot& SafetensorsWriter::slot(const std::string& name) {
  const auto found = slots_.find(name);
  if (found == slots_.end()) throw std::logic_error(name + " is not in the header of " + path_.string());
  return found->second;
}

void SafetensorsWriter::write(const std::string& name, int64_t offset, std::span<const std::byte> bytes) {
  Slot& place = slot(name);
  if (offset < 0 || offset + std::ssize(bytes) > place.info.bytes()) {
    throw std::logic_error("a write passes the end of " + name);
  }
  file_ ? file_->write(place.start + offset, bytes) : write_into(path_, place.start + offset, bytes);
  place.written += std::ssize(bytes);
}

void SafetensorsWriter::write(const std::string& name, const at::Tensor& tensor) {
  const TensorInfo& info = slot(name).info;
  if (tensor.scalar_type() != info.dtype || tensor.numel() != info.elements()) {
    throw std::logic_error(name + " does not have the dtype and size in the header");
  }
  write(name, 0, tensor_bytes(tensor.cpu().contiguous()));
}

void SafetensorsWriter::finish() {
  for (const auto& [name, place] : slots_) {
    if (place.written != place.info.bytes()) {
      throw std::logic_error(
          fmt::format("{} bytes of {} were written, not {}", place.written, name, place.info.bytes()));
    }
  }
  file_ ? file_->finish() : sync_path(path_);
}

void SafetensorsWriter::close_between_writes() {
  if (file_) file_->finish();
  file_.reset();
}

void write_safetensors(const fs::path& path, const NamedTensors& tensors,
                       const SafetensorsMetadata& metadata) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors)
    infos.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  SafetensorsWriter writer(path, infos, metadata);
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor);
  writer.finish();
}

ModelWeightsWriter::ModelWeightsWriter(const fs::path& folder, const std::vector<TensorInfo>& tensors,
                                       int64_t max_shard_bytes) {
  std::vector<std::vector<TensorInfo>> groups(1);
  int64_t in_shard = 0;
  int64_t total = 0;
  for (const TensorInfo& info : tensors) {
    if (in_shard > 0 && in_shard + info.bytes() > max_shard_bytes) {
      groups.emplace_back();
      in_shard = 0;
    }
    groups.back().push_back(info);
    shard_of_[info.name] = groups.size() - 1;
    in_shard += info.bytes();
    total += info.bytes();
  }
  if (groups.size() == 1) {
    shards_.emplace_back(folder / "model.safetensors", tensors);
    return;
  }
  const auto file_name = [&](size_t shard) {
    return fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, groups.size());
  };
  for (size_t shard = 0; shard < groups.size(); ++shard) {
    shards_.emplace_back(folder / file_name(shard), groups[shard]);
    if (shards_.size() > most_open_shards()) shards_.back().close_between_writes();
  }
  Json weight_map = Json::object();
  for (const auto& [name, shard] : shard_of_) append_member(weight_map, name, file_name(shard));
  write_file(folder / "model.safetensors.index.json",
             json_text({{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}}));
}

void ModelWeightsWriter::write(const std::string& name, int64_t offset, std::span<const std::byte> bytes) {
  shards_[shard_of_.at(name)].write(name, offset, bytes);
}

void ModelWeightsWriter::write(const std::string& name, const at::Tensor& tensor) {
  shards_[shard_of_.at(name)].write(name, tensor);
}

void ModelWeightsWriter::finish() {
  for (SafetensorsWriter& shard : shards_) shard.finish();
}

}  // namespace upcast
