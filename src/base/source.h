// Where a base model comes from: its config, its weights as they are on disk, and the files beside them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "src/base/codecs/quantisation_config.h"
#include "src/base/codecs/stored_weight.h"
#include "src/base/weight_shift.h"
#include "src/formats/tensor_source.h"
#include "src/support/files.h"
#include "src/support/json.h"

namespace upcast {

class SavedBase;

// Where NVIDIA's ModelOpt describes its quantisation, in place of a quantization_config.
inline constexpr const char* kModelOptFile = "hf_quant_config.json";

// The start of a name in transformers' memory, and what files may have in its place.
struct Renaming {
  std::string_view in_memory;
  std::string_view in_files;
};

// A model that was saved without its head.
inline constexpr Renaming kWithoutHead{"model.", ""};

// Callers use transformers' full names, which the files may spell otherwise. Opening
// refuses a quantization_config that cannot be read. Copies share the open files.
class BaseSource {
 public:
  static BaseSource from_folder(const fs::path& folder);
  // OUTPUT/base, as save_base wrote it. It looks like the folder it was saved from.
  static BaseSource from_saved(const fs::path& folder);
  // For sizes only: it contains no tensor, every request is granted, and nothing can be read.
  static BaseSource from_config(const fs::path& folder);
  static BaseSource without_files(Json config = Json::object()) { return {{}, std::move(config)}; }

  const fs::path& folder() const { return folder_; }  // holds config.json and the tokenizer's files
  // What the model is read from, and a merge writes: the stored config, or what set_config() has made of it.
  const Json& config() const { return config_; }
  void set_config(Json config) { config_ = std::move(config); }
  void set_renamings(std::vector<Renaming> renamings) { renamings_ = std::move(renamings); }
  const Json& stored_config() const { return stored_config_; }
  // Of the weights that are not quantised. Where the config disagrees with them, they are right.
  at::ScalarType dtype() const;
  const QuantisationConfig& quantisation() const { return quantisation_; }
  // For sizes while the weights are absent: that config, or else what kModelOptFile says.
  const QuantisationConfig& likely_quantisation() const { return likely_; }
  bool has_weights() const { return tensors_ != nullptr; }
  // model_fingerprint of the original folder. It reads up to 1 GiB: one rank is enough.
  std::string fingerprint() const;

  // For a run that began in checkpoint version 1: reads the folder as it was read then, and refuses no more.
  void keep_first_reading() { as_first_read_ = true; }
  bool as_first_read() const { return as_first_read_; }

  // The same files, with `shifts` (which may be null) taken out of the weights that they name. Their factors
  // need not have values until one of those is read.
  BaseSource with_shifts(std::shared_ptr<const WeightShifts> shifts) const;
  bool has_shifts() const { return shifts_ != nullptr; }
  const WeightShift* shift_of(const std::string& name) const;  // null if it has none

  bool contains(const std::string& name) const;
  // That of the values, however they are packed. InputError if the tensor is absent.
  std::vector<int64_t> shape(const std::string& name) const;

  // `name`, and whatever else the files may call it.
  std::vector<std::string> spellings(const std::string& name) const;
  // The name in the files, or `name` itself if they do not have it.
  std::string resolve(const std::string& name) const;
  StoredWeight describe(const std::string& name) const;
  const TensorSource& tensors() const;                     // under their names on disk
  const SavedBase* saved() const { return saved_.get(); }  // null unless from_saved

 private:
  BaseSource(fs::path folder, Json config);

  fs::path folder_;
  Json stored_config_;
  Json config_;
  std::vector<Renaming> renamings_ = {kWithoutHead};
  bool as_first_read_ = false;
  QuantisationConfig quantisation_;
  QuantisationConfig likely_;
  std::shared_ptr<const TensorSource> tensors_;
  std::shared_ptr<const SavedBase> saved_;
  std::shared_ptr<const WeightShifts> shifts_;
};

// Copies what belongs with a model besides config.json and the weights: the generation config, kModelOptFile,
// the settings of a processor for images or sound and, if asked, the tokenizer's files. Private paths are
// left out.
void copy_side_files(const fs::path& model, const fs::path& to, bool with_tokenizer);

}  // namespace upcast
