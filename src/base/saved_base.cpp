#include "src/base/saved_base.h"

#include <algorithm>
#include <set>

#include "src/base/saved_format.h"
#include "src/support/error.h"
#include "src/support/json.h"

namespace upcast {

SavedBase::SavedBase(fs::path folder)
    : folder_(std::move(folder)),
      held_folder_(opendir(folder_.c_str()), closedir),
      files_([this](size_t rank) { return file_path(rank); }) {
  const fs::path path = folder_ / saved_format::kManifest;
  const Json manifest = read_json(path, saved_format::kMaxManifestBytes);
  if (const Json version = manifest.value("format_version", Json());
      version != saved_format::kFormatVersion) {
    throw InputError("{} has format_version {}, but this Upcast reads {}.", path.string(), brief(version),
                     saved_format::kFormatVersion);
  }
  if (!held_folder_) throw InputError("cannot list {}", location());
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds)
      throw InputError("{} is damaged: {}. Restore it, or the original model.", path.string(), fault);
  };
  try {
    fingerprint_ = manifest.at("fingerprint");
    weights_hash_ = manifest.value("weights", "");
    require(manifest.at("config") == hash_file(folder_ / "config.json"), "config.json has changed");
    const std::set<fs::path> present(fs::directory_iterator(folder_), {});
    const auto files = manifest.at("files").get<size_t>();
    for (size_t rank = 0; rank < files; ++rank) {
      const fs::path file = folder_ / saved_format::file_name(rank);
      if (!present.contains(file))
        throw InputError("{} is missing. Restore it, or the original model.", file.string());
    }
    for (const Json& tensor : manifest.at("tensors")) {
      const std::optional<at::ScalarType> dtype = parse_dtype(tensor.at("dtype").get<std::string>());
      require(dtype.has_value(), "a dtype is unknown");
      TensorInfo info{tensor.at("name"), *dtype, tensor.at("shape")};
      require(tensors_.empty() || tensors_.back().name < info.name, "its tensors are out of order");
      entries_.push_back({tensor.at("file"), tensor.at("bytes"), tensor.value("loaded_as", "")});
      require(entries_.back().file < files, "a tensor is in no file");
      tensors_.push_back(std::move(info));
    }
  } catch (const Json::exception& error) {
    require(false, error.what());
  }
}

// A job that saves another base sets this one aside, and may go on reading it.
fs::path SavedBase::file_path(size_t rank) const {
  const fs::path held = fmt::format("/proc/self/fd/{}", dirfd(held_folder_.get()));
  std::error_code absent;
  return (fs::equivalent(folder_, held, absent) ? folder_ : held) / saved_format::file_name(rank);
}

void SavedBase::read_range(size_t index, int64_t offset, std::span<std::byte> out) const {
  if (!entries_[index].loaded_format.empty()) {
    throw InputError(
        "{} holds {} only as it was trained against, in {}. Another model.storage, or merge.base=original, "
        "needs the original model: set model.path to it.",
        location(), tensors_[index].name, entries_[index].loaded_format);
  }
  read_loaded(tensors_[index].name, offset, out);
}

void SavedBase::read_loaded(const std::string& name, int64_t offset, std::span<std::byte> out) const {
  if (out.empty()) return;
  const Entry& saved = entry(name);
  const Hdf5File file = files_[saved.file];
  const Hdf5Dataset data = file.dataset("tensors/" + name);
  const Hdf5Dataset checksums = file.dataset("checksums/" + name);
  const int64_t end = offset + std::ssize(out);
  std::vector<std::byte> piece;
  for (int64_t at = offset / saved_format::kPieceBytes * saved_format::kPieceBytes; at < end;
       at += saved_format::kPieceBytes) {
    piece.resize(std::clamp<int64_t>(data.size() - at, 0, saved_format::kPieceBytes));
    data.read(at, at::kByte, piece);
    if (data.size() < end ||
        saved_format::checksum(piece) != checksums.read<int64_t>(at / saved_format::kPieceBytes, 1)[0]) {
      throw InputError("{} is damaged: {} does not match its checksum. Restore it, or the original model.",
                       (folder_ / saved_format::file_name(saved.file)).string(), name);
    }
    const int64_t begin = std::max(at, offset);
    std::copy_n(piece.begin() + (begin - at), std::min(end, at + std::ssize(piece)) - begin,
                out.begin() + (begin - offset));
  }
}

}  // namespace upcast
