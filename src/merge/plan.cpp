#include "src/merge/plan.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>
#include <set>

#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

using kernels::Encoding;

std::string module_of(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

class Planner {
 public:
  Planner(const BaseLayout& layout, const MergeOptions& options)
      : layout_(&layout), source_(&layout.source()), storage_(options.settings.dtype) {
    plan_.config = source_->config();
    plan_.config.merge_patch(options.config_patch);
    for (size_t index = 0; index < layout.weights().size(); ++index) {
      declared_[layout.weights()[index].stored->data.name].push_back(static_cast<int>(index));
    }
    for (const std::string& name : options.dropped) {
      if (!declared_.contains(source_->resolve(name))) leave_out(name);
    }
  }

  MergePlan finish(const std::vector<WeightEdit>& edits) && {
    std::map<std::string, std::vector<Piece>> edited;
    for (const auto& [name, weights] : declared_) edited[name];
    for (const WeightEdit& edit : edits) {
      const std::string& own = layout_->weight(edit.weight).request.name;
      edited[source_->resolve(edit.output_name.empty() ? own : edit.output_name)].push_back(
          {edit.weight.index, &edit});
    }
    for (const auto& [name, pieces] : edited) add_output(name, pieces);
    for (const TensorInfo& info : source_->tensors().tensors()) {
      if (!left_out_.contains(info.name)) plan_.copies.push_back(info);
    }
    if (storage_ != Storage::automatic) describe_dtype();
    return std::move(plan_);
  }

 private:
  const Weight& weight(int index) const { return layout_->weights()[index]; }

  void leave_out(const std::string& name) {
    if (!source_->contains(name)) return;
    for (const TensorInfo& info : source_->describe(name).tensors()) left_out_.insert(info.name);
  }

  // Adds, to the edited pieces, the weights of tensor `from` that fill the gaps. Returns the values covered.
  int64_t tile(const std::string& name, const std::string& from, std::vector<Piece>& pieces) const {
    std::map<int64_t, int64_t> ranges;
    const auto claim = [&](const Weight& part) {
      const int64_t begin = part.request.first_value();
      const int64_t end = begin + part.rows * part.cols;
      const auto after = ranges.lower_bound(end);
      return (after == ranges.begin() || std::prev(after)->second <= begin) &&
             ranges.emplace(begin, end).second;
    };
    for (const Piece& piece : pieces) TORCH_CHECK(claim(weight(piece.weight)), "two edits overlap in ", name);
    for (const int index : declared_.at(from)) {
      if (claim(weight(index))) pieces.push_back({index});
    }
    int64_t covered = 0;
    for (const auto& [begin, end] : ranges) {
      TORCH_CHECK(begin == covered, "the model declares only part of ", name);
      covered = end;
    }
    return covered;
  }

  // `whole` says that the tensor keeps its name and shape, and comes a matrix at a time.
  StoredWeight choose_stored(const std::string& name, const Weight& first, std::vector<int64_t> shape,
                             bool whole) {
    const StoredWeight& disk = *first.stored;
    const at::ScalarType model_dtype = config_dtype(source_->config());
    WeightFormat format = disk.format;
    if (storage_ != Storage::automatic) {
      const WeightFormat asked = WeightFormat::of(storage_);
      if (!asked.quantised() || first.request.role == WeightRole::projection) {
        format = asked;
      } else if (format.quantised()) {
        format = {.dtype = model_dtype};
      }
    } else if (format.encoding != Encoding::plain && !whole) {
      format = {.dtype = model_dtype};
      if (plan_.config.contains("quantization_config")) {
        skip_module(plan_.config["quantization_config"], source_->quantisation().method, module_of(name));
      }
      warn("{} is merged into {} and not {}: it is a table, and is written in slices.", name, format.name(),
           disk.format.name());
    } else if (format.encoding == Encoding::scaled || format.nested ||
               (format.encoding == Encoding::nf4 && disk.shape.size() == 2)) {
      return disk;
    }
    if (format.encoding == Encoding::nf4) {
      if (first.request.transposed) std::ranges::reverse(shape);
      if (shape.size() == 3 && shape[1] * shape[2] % format.block_cols != 0) {
        throw InputError(
            "merge.dtype: nf4 cannot hold {}, whose experts are not whole blocks of {} values. Use "
            "merge.dtype=bf16.",
            name, format.block_cols);
      }
    }
    return plan_weight(name, shape, format, model_dtype);
  }

  void add_output(const std::string& name, std::vector<Piece> pieces) {
    const bool edited = std::ranges::any_of(pieces, [&](const Piece& piece) {
      return piece.edit->delta || piece.edit->replacement.defined() ||
             weight(piece.weight).stored->data.name != name;
    });
    const Weight& first = weight(pieces.empty() ? declared_.at(name).front() : pieces.front().weight);
    const StoredWeight& disk = *first.stored;
    const int64_t values = tile(name, disk.data.name, pieces);
    const int64_t stored_values = c10::multiply_integers(first.request.shape);
    const bool touched = edited || values > stored_values || first.changed_at_load();
    if (!touched && (storage_ == Storage::automatic || keeps_dtype(first))) return;

    TORCH_CHECK(values >= stored_values, "the model declares only part of ", name);
    std::vector<int64_t> shape = first.request.shape;
    if (values > stored_values) shape[0] = values / (stored_values / shape[0]);
    const bool whole =
        name == disk.data.name && values == stored_values && std::ssize(pieces) == disk.matrices();
    plan_.outputs.push_back(choose_stored(name, first, shape, whole));
    leave_out(name);
    for (const TensorInfo& info : plan_.outputs.back().tensors()) left_out_.insert(info.name);
    if (storage_ != Storage::automatic && disk.format.quantised()) leave_out_calibration(name);
    for (Piece& piece : pieces) {
      piece.output = plan_.outputs.size() - 1;
      plan_.pieces.push_back(piece);
    }
  }

  // Under a merge.dtype other than `source`.
  bool keeps_dtype(const Weight& part) const {
    const WeightFormat asked = WeightFormat::of(storage_);
    const WeightFormat& disk = part.stored->format;
    return !disk.quantised() && (asked.quantised() ? part.request.role == WeightRole::other : asked == disk);
  }

  // These belong to the source's quantization_config, which is going.
  void leave_out_calibration(const std::string& name) {
    for (const char* suffix :
         {".input_scale", ".activation_scale", ".input_zero_point", ".weight_zero_point"}) {
      left_out_.insert(module_of(name) + suffix);
    }
    left_out_.insert(name + "_activation_scale");
  }

  void describe_dtype() {
    Json& config = plan_.config;
    const WeightFormat format = WeightFormat::of(storage_);
    config.erase("quantization_config");
    const at::ScalarType dtype = format.quantised() ? config_dtype(config) : format.dtype;
    if (config.contains("torch_dtype")) config["torch_dtype"] = torch_dtype_name(dtype);
    if (config.contains("dtype") || !config.contains("torch_dtype"))
      config["dtype"] = torch_dtype_name(dtype);
    if (!format.quantised()) return;
    std::set<std::string> skipped = {"lm_head"};
    for (const Weight& part : layout_->weights()) {
      if (part.request.role == WeightRole::other && part.request.shape.size() == 2) {
        skipped.insert(module_of(part.request.name));
      }
    }
    config["quantization_config"] =
        make_quantisation_config(storage_, dtype, {skipped.begin(), skipped.end()});
  }

  const BaseLayout* layout_;
  const BaseSource* source_;
  Storage storage_;
  std::map<std::string, std::vector<int>> declared_;  // by name on disk
  std::set<std::string> left_out_;                    // of the source's tensors, those not to copy
  MergePlan plan_;
};

}  // namespace

std::vector<TensorInfo> MergePlan::tensors() const {
  std::vector<TensorInfo> all = copies;
  for (const StoredWeight& output : outputs) std::ranges::move(output.tensors(), std::back_inserter(all));
  std::ranges::sort(all, {}, &TensorInfo::name);
  return all;
}

MergePlan plan_merge(const BaseLayout& layout, const std::vector<WeightEdit>& edits,
                     const MergeOptions& options) {
  return Planner(layout, options).finish(edits);
}

}  // namespace upcast
