#include "src/formats/model_folder.h"

#include <algorithm>
#include <bit>
#include <map>

#include "src/formats/private_paths.h"
#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// A dangling symbolic link, as in a damaged Hub cache, counts as present, so that opening
// it reports the cause.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

[[noreturn]] void explain_missing_weights(const fs::path& folder) {
  std::string shard;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with("model-") && name.ends_with(".safetensors")) shard = name;
    if (name.starts_with("pytorch_model") || name.ends_with(".gguf") || name.ends_with(".pth")) {
      throw InputError(
          "{} has its weights in {}, and Upcast reads only safetensors. Convert them: load the model in "
          "transformers and call save_pretrained",
          folder.string(), name);
    }
  }
  if (!shard.empty()) {
    throw InputError("{} has {} but not {}. Download it too", folder.string(), shard, kIndexFile);
  }
  throw InputError("{} has no weights: neither {} nor {}", folder.string(), kSingleFile, kIndexFile);
}

// The names of the tensors in each shard file, according to the index.
std::map<std::string, std::vector<std::string>> read_index(const fs::path& path) {
  const Json index = read_json(path, int64_t{64} << 20);
  if (!index.contains("weight_map") || !index["weight_map"].is_object() || index["weight_map"].empty()) {
    throw InputError("{} has no weight_map from tensors to files", path.string());
  }
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [name, file] : index["weight_map"].get_ref<const Json::object_t&>()) {
    const fs::path relative = fs::path(file.is_string() ? file.get<std::string>() : "").lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      throw InputError("{} puts {} in {}, which is outside the model's folder", path.string(), brief(name),
                       brief(file));
    }
    names[relative.string()].push_back(name);
  }
  return names;
}

// Hashes JSON so that the order of keys and the spelling of numbers make no difference.
void add_canonically(Hasher& hasher, const Json& value) {
  if (value.is_object()) {
    std::map<std::string_view, const Json*> members;
    for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) members[key] = &member;
    hasher.add("{").add(std::ssize(members));
    for (const auto& [key, member] : members) add_canonically(hasher.add(key), *member);
  } else if (value.is_array()) {
    hasher.add("[").add(std::ssize(value));
    for (const Json& item : value) add_canonically(hasher, item);
  } else if (value.is_number()) {
    hasher.add("0").add(std::bit_cast<int64_t>(value.get<double>()));
  } else {
    hasher.add(value.dump());
  }
}

}  // namespace

Json read_model_config(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    throw InputError("{} is not a folder. A model is a folder with config.json and safetensors weights",
                     folder.string());
  }
  if (is_present(folder / "config.json")) return read_json(folder / "config.json");
  if (is_present(folder / "adapter_config.json")) {
    throw InputError(
        "{} is an adapter, not a model. Give it as adapter.init_from, and its base as model.path",
        folder.string());
  }
  throw InputError("{} is not a Hugging Face model folder: it has no config.json", folder.string());
}

Json setting_or_text_setting(const Json& config, const std::string& key) {
  if (config.contains(key) && !config[key].is_null()) return config[key];
  return config.contains(kTextConfig) && config[kTextConfig].contains(key) ? config[kTextConfig][key]
                                                                           : Json();
}

ModelFolder::ModelFolder(fs::path folder) : folder_(std::move(folder)), config_(read_model_config(folder_)) {
  std::map<std::string, size_t> homes;
  // As in transformers, a single file wins over an index.
  if (is_present(folder_ / kSingleFile)) {
    files_.emplace_back(folder_ / kSingleFile);
  } else if (is_present(folder_ / kIndexFile)) {
    for (const auto& [file, names] : read_index(folder_ / kIndexFile)) {
      if (!is_present(folder_ / file)) {
        throw InputError("{} is missing the shard {}, which {} lists. Download or copy it again", location(),
                         file, kIndexFile);
      }
      SafetensorsFile& shard = files_.emplace_back(folder_ / file);
      if (files_.size() > most_open_shards()) shard.close_between_reads();
      for (const std::string& name : names) {
        if (shard.find(name) == nullptr) {
          throw InputError("{} lacks the tensor {}, which {} puts there. The files are from different models",
                           shard.location(), brief(name), kIndexFile);
        }
        homes[name] = files_.size() - 1;
      }
    }
  } else {
    explain_missing_weights(folder_);
  }
  for (size_t file = 0; file < files_.size(); ++file) {
    for (const TensorInfo& tensor : files_[file].tensors()) homes.emplace(tensor.name, file);
  }
  for (const auto& [name, file] : homes) {
    tensors_.push_back(files_[file].info(name));
    file_of_.push_back(file);
  }
}

void ModelFolder::read_range(size_t index, int64_t offset, std::span<std::byte> out) const {
  files_[file_of_[index]].read(tensors_[index].name, offset, out);
}

// Checkpoints record this fingerprint, so any change to how it is computed would stop them from resuming.
std::string weights_fingerprint(const TensorSource& weights) {
  constexpr int64_t kWholeBytes = int64_t{1} << 30;
  constexpr int64_t kChunkBytes = 1 << 20;
  constexpr int64_t kSampleBytes = 16 << 10;
  constexpr int64_t kSamples = 4096;  // over all tensors, but at least two of each

  int64_t total = 0;
  for (const TensorInfo& tensor : weights.tensors()) total += tensor.bytes();
  const int64_t samples =
      std::max<int64_t>(2, kSamples / std::max<int64_t>(1, std::ssize(weights.tensors())));

  Hasher hasher;
  std::vector<std::byte> buffer(kChunkBytes);
  for (const TensorInfo& tensor : weights.tensors()) {
    hasher.add(tensor.name).add(dtype_name(tensor.dtype)).add(std::ssize(tensor.shape));
    for (const int64_t size : tensor.shape) hasher.add(size);
    const auto add_piece = [&](int64_t offset, int64_t length) {
      const auto piece = std::span(buffer).first(std::min(length, tensor.bytes() - offset));
      weights.read(tensor.name, offset, piece);
      hasher.add_bytes(piece);
    };
    if (total <= kWholeBytes || tensor.bytes() <= samples * kSampleBytes) {
      for (int64_t offset = 0; offset < tensor.bytes(); offset += kChunkBytes) add_piece(offset, kChunkBytes);
    } else {
      for (int64_t i = 0; i < samples; ++i)
        add_piece((tensor.bytes() - kSampleBytes) * i / (samples - 1), kSampleBytes);
    }
  }
  return hasher.hex();
}

std::string model_fingerprint(const Json& config, const TensorSource& weights) {
  Json settings = config;
  for (const char* note : {"_name_or_path", "transformers_version", "use_cache"}) settings.erase(note);
  Hasher hasher;
  add_canonically(hasher, settings);
  return hasher.add(weights_fingerprint(weights)).hex();
}

std::vector<fs::path> tokenizer_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
        "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "vocab.json",
        "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"}) {
    if (fs::is_regular_file(folder / name)) files.emplace_back(name);
  }
  const fs::path templates = "additional_chat_templates";
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder / templates, ignored)) {
    if (entry.is_regular_file()) files.push_back(templates / entry.path().filename());
  }
  return files;
}

void copy_tokenizer(const fs::path& from, const fs::path& to) {
  for (const fs::path& file : tokenizer_files(from)) {
    make_folders((to / file).parent_path());
    (file == "tokenizer_config.json" ? copy_without_private_paths : copy_contents)(from / file, to / file);
  }
}

}  // namespace upcast
