// A Hugging Face model folder: config.json, and weights in one safetensors file or in shards with an index.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "src/formats/safetensors.h"
#include "src/support/json.h"

namespace upcast {

// config.json alone, for what needs no weights.
Json read_model_config(const fs::path& folder);

// The key under which a multimodal model's config has the settings of its text model.
inline constexpr const char* kTextConfig = "text_config";
// A setting that such a config may state in either place. Null if it does in neither.
Json setting_or_text_setting(const Json& config, const std::string& key);

// Opening reads and checks every header, and no weights.
class ModelFolder final : public TensorSource {
 public:
  explicit ModelFolder(fs::path folder);

  const fs::path& path() const { return folder_; }
  const Json& config() const { return config_; }

  std::string location() const override { return folder_.string(); }
  const std::vector<TensorInfo>& tensors() const override { return tensors_; }

 private:
  void read_range(size_t index, int64_t offset, std::span<std::byte> out) const override;

  fs::path folder_;
  Json config_;
  std::vector<SafetensorsFile> files_;
  std::vector<TensorInfo> tensors_;
  std::vector<size_t> file_of_;
};

// A hash of the tensors' names, dtypes, shapes and contents, independent of their path and of how they are
// split into files. Up to 1 GiB of weights is hashed whole; beyond that, evenly spaced samples of every
// tensor are. It is not collective.
std::string weights_fingerprint(const TensorSource& weights);

// A hash of weights_fingerprint() and of config.json's values, which decide what the weights compute.
std::string model_fingerprint(const Json& config, const TensorSource& weights);

// The files of `folder` that make up its tokenizer and chat templates, as paths relative to it.
std::vector<fs::path> tokenizer_files(const fs::path& folder);
void copy_tokenizer(const fs::path& from, const fs::path& to);

}  // namespace upcast
