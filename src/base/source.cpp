#include "src/base/source.h"

#include <algorithm>
#include <map>

#include "src/base/saved_base.h"
#include "src/formats/model_folder.h"
#include "src/formats/private_paths.h"

namespace upcast {

BaseSource::BaseSource(fs::path folder, Json config)
    : folder_(std::move(folder)),
      stored_config_(std::move(config)),
      config_(stored_config_),
      quantisation_(read_quantisation_config(config_, (folder_ / "config.json").string())),
      likely_(quantisation_) {}

BaseSource BaseSource::from_folder(const fs::path& folder) {
  BaseSource source = from_config(folder);
  source.tensors_ = std::make_shared<ModelFolder>(folder);
  return source;
}

BaseSource BaseSource::from_saved(const fs::path& folder) {
  BaseSource source = from_config(folder);
  source.saved_ = std::make_shared<SavedBase>(folder);
  source.tensors_ = source.saved_;
  return source;
}

BaseSource BaseSource::from_config(const fs::path& folder) {
  BaseSource source(folder, read_model_config(folder));
  if (source.quantisation_.method.empty() && fs::is_regular_file(folder / kModelOptFile))
    source.likely_ = read_modelopt_hint(read_json(folder / kModelOptFile));
  return source;
}

std::string BaseSource::fingerprint() const {
  return saved_ ? saved_->fingerprint() : model_fingerprint(stored_config_, tensors());
}

at::ScalarType BaseSource::dtype() const {
  const at::ScalarType stated = config_dtype(config_);
  if (!tensors_) return stated;
  std::map<at::ScalarType, int64_t> values;
  for (const TensorInfo& tensor : tensors_->tensors()) {
    // Scales and masks have types of their own, and packed 4-bit codes may be one column of any type.
    const bool is_matrix = tensor.shape.size() >= 2 && tensor.shape.back() > 1 &&
                           tensor.name.find("_scale") == std::string::npos && !tensor.name.ends_with(".bias");
    if (is_matrix &&
        (tensor.dtype == at::kFloat || tensor.dtype == at::kBFloat16 || tensor.dtype == at::kHalf))
      values[tensor.dtype] += tensor.elements();
  }
  if (values.empty()) return stated;
  return std::ranges::max_element(values, {}, [](const auto& entry) { return entry.second; })->first;
}

BaseSource BaseSource::with_shifts(std::shared_ptr<const WeightShifts> shifts) const {
  BaseSource other = *this;
  other.shifts_ = std::move(shifts);
  return other;
}

const WeightShift* BaseSource::shift_of(const std::string& name) const {
  return shifts_ && shifts_->contains(name) ? &shifts_->at(name) : nullptr;
}

bool BaseSource::contains(const std::string& name) const {
  return tensors_ && has_weight(*tensors_, resolve(name));
}

std::vector<int64_t> BaseSource::shape(const std::string& name) const {
  return describe(name).shape;
}

std::vector<std::string> BaseSource::spellings(const std::string& name) const {
  std::vector<std::string> all = {name};
  for (const auto& [in_memory, in_files] : renamings_) {
    if (name.starts_with(in_memory)) all.push_back(std::string(in_files) + name.substr(in_memory.size()));
  }
  return all;
}

std::string BaseSource::resolve(const std::string& name) const {
  if (!tensors_) return name;
  for (const std::string& spelling : spellings(name)) {
    if (has_weight(*tensors_, spelling)) return spelling;
  }
  return name;
}

StoredWeight BaseSource::describe(const std::string& name) const {
  return describe_weight(tensors(), quantisation_, resolve(name));
}

const TensorSource& BaseSource::tensors() const {
  if (!tensors_) throw std::logic_error("this model was opened for its sizes, and has no weights");
  return *tensors_;
}

void copy_side_files(const fs::path& model, const fs::path& to, bool with_tokenizer) {
  if (with_tokenizer) copy_tokenizer(model, to);
  for (const char* name : {"generation_config.json", kModelOptFile, "processor_config.json",
                           "preprocessor_config.json", "video_preprocessor_config.json"}) {
    if (fs::is_regular_file(model / name)) copy_without_private_paths(model / name, to / name);
  }
}

}  // namespace upcast
