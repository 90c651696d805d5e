// upcast inspect: describes and verifies a run, checkpoint, adapter or model folder. It changes nothing.
#include <ATen/ops/isfinite.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "dist/together.h"
#include "src/base/save_base.h"
#include "src/base/saved_base.h"
#include "src/checkpoint/manifest.h"
#include "src/cli/shared_config.h"
#include "src/config/settings.h"
#include "src/config/sources.h"
#include "src/config/yaml.h"
#include "src/formats/model_folder.h"
#include "src/formats/safetensors.h"
#include "src/model/families/registry.h"
#include "src/model/layers/experts.h"
#include "src/model/model.h"
#include "src/model/readout/score.h"
#include "src/peft/peft_folder.h"
#include "src/run/outputs.h"
#include "src/run/run_folder.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"
#include "src/support/utf8.h"

namespace upcast {
namespace {

void show(std::string_view label, std::string_view text) {
  fmt::print("  {:<13} {}\n", label, printable_line(text));
}

// "a=1, b=2", without what is off or empty.
std::string listing(const Json& values, std::string_view prefix = "") {
  std::vector<std::string> pairs;
  for (const auto& member : values.items()) {
    const Json& value = member.value();
    if (!member.key().starts_with(prefix) || value.empty() || value == false) continue;
    pairs.push_back(member.key().substr(prefix.size()) + "=" +
                    (value.is_array() ? brief(value) : yaml_text(value)));
  }
  return fmt::to_string(fmt::join(pairs, ", "));
}

void show_tensors(const TensorSource& source) {
  std::map<std::string_view, int64_t> elements;
  int64_t bytes = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    elements[dtype_name(tensor.dtype)] += tensor.elements();
    bytes += tensor.bytes();
  }
  std::string text = fmt::format("{} in {}", source.tensors().size(), human_bytes(bytes));
  for (const auto& [dtype, count] : elements) text += fmt::format("; {} values in {}", count, dtype);
  show("tensors", text);
}

void require_finite(const TensorSource& source) {
  for (const TensorInfo& tensor : source.tensors()) {
    if (at::isfinite(source.read(tensor.name).to(at::kFloat)).all().item<bool>()) continue;
    throw InputError("{}: {} holds values that are not finite", source.location(), tensor.name);
  }
}

void describe_checkpoint(const Checkpoint& checkpoint, bool with_settings) {
  const CheckpointState& state = checkpoint.state();
  show("step", fmt::format("{}, written by {} rank(s)", state.step, checkpoint.ranks()));
  if (state.eval_loss) show("eval loss", fmt::format("{:.6g}", *state.eval_loss));
  show_tensors(checkpoint);
  if (with_settings) {
    for (const std::string section :
         {"model", "adapter", "objective", "precision", "data", "train", "optimizer"}) {
      show(section, listing(state.settings, section + "."));
    }
    Json counters = state.trainer;
    counters.erase("first_update");
    show("state", listing(counters));
    show("fingerprints", listing(state.fingerprints));
  }
  require_finite(checkpoint);
}

void describe_adapter(const fs::path& folder) {
  const PeftConfig peft = read_peft_config(folder);
  show("base model", peft.base_model.empty() ? "not recorded" : peft.base_model);
  show("settings", listing(adapter_settings(peft.adapter)));
  const SafetensorsFile weights = open_peft_weights(folder);
  show_tensors(weights);
  if (weights.tensors().empty()) throw InputError("{} holds no tensors", weights.location());
  require_finite(weights);
}

void describe_model(const BaseSource& source) {
  show_tensors(source.tensors());
  const ModelSpec spec = read_model_spec(source.config());
  const auto experts = spec.layers<ExpertsSpec>();
  std::vector<size_t> layers;
  for (const StackSpec* stack : spec.stacks()) layers.push_back(stack->blocks.size());
  show("model", fmt::format("{}: {} layers of width {}, {} tokens{}", spec.type, fmt::join(layers, " + "),
                            spec.hidden, spec.vocabulary,
                            experts.empty() ? "" : fmt::format(", {} experts", experts.front()->count)));
  if (const Json quantisation = setting_or_text_setting(source.config(), "quantization_config");
      quantisation.is_object()) {
    show("quantised by", yaml_text(quantisation.value("quant_method", Json())));
  }
  // Laying a model out checks that every weight is there, in the shape that the config implies.
  const Model model(source, Storage::automatic, no_adapter(), stored_vocabulary(spec, source));
  show("fingerprint", source.fingerprint());
}

void describe_saved_base(const fs::path& folder) {
  const BaseSource source = BaseSource::from_saved(folder);
  const SavedBase& saved = *source.saved();
  std::vector<std::byte> buffer(16 << 20);
  int64_t total = 0;
  for (const TensorInfo& tensor : saved.tensors()) {
    const int64_t bytes = saved.saved_bytes(tensor.name);
    for (int64_t offset = 0; offset < bytes; offset += std::ssize(buffer)) {
      saved.read_loaded(tensor.name, offset,
                        std::span(buffer).first(std::min(std::ssize(buffer), bytes - offset)));
    }
    total += bytes;
  }
  show("tensors", fmt::format("{} in {}", saved.tensors().size(), human_bytes(total)));
  show("fingerprint", source.fingerprint());
}

// Says which step the adapter or merge in `folder` holds. `result` is its run's final result,
// if that is known.
void describe_origin(const fs::path& folder, const std::optional<Origin>& result) {
  const std::optional<Output> output = read_output(folder);
  if (!output) return;
  show("holds", describe(*output, result));
  if (output->files && !output->is_untouched()) show("changed", "its files are not all as Upcast wrote them");
}

void describe_run(const fs::path& folder) {
  const Config config = load_config(folder.string(), {});
  show("model", config.model.path);
  show("data", fmt::to_string(fmt::join(files_of(config.data.train), ", ")));
  if (!fs::exists(folder / "summary.json")) {
    show("summary", "none: the run is under way, or was killed");
    return;
  }
  Json summary = read_json(folder / "summary.json");
  show("finished", yaml_text(summary.value("finished", Json())));
  for (const char* key : {"finished", "precision"}) summary.erase(key);
  show("summary", listing(summary));
}

// Every method is collective. Rank 0 prints, and a fault in one part does not hide the others.
class Inspection {
 public:
  explicit Inspection(dist::Job& job) : job_(job) {}
  const std::vector<std::string>& faults() const { return faults_; }

  // False if `folder` is of no kind that Upcast knows.
  bool inspect(const fs::path& folder) {
    if (fs::exists(folder / "config.yaml") || fs::exists(checkpoints_folder(folder))) {
      inspect_run(folder);
    } else if (fs::exists(folder / kManifestFile) || fs::exists(folder / rank_file_name(0))) {
      inspect_checkpoint(folder, true);
    } else {
      return inspect_weights(folder, result_of(real_path(folder).parent_path()));
    }
    return true;
  }

 private:
  bool inspect_weights(const fs::path& folder, const std::optional<Origin>& result) {
    if (has_saved_base(folder)) {
      part("Saved base", folder, "every checksum matches", [&] { describe_saved_base(folder); });
    } else if (fs::exists(folder / "adapter_config.json")) {
      part("Adapter", folder, "its settings are supported and its values are finite", [&] {
        describe_origin(folder, result);
        describe_adapter(folder);
      });
    } else if (fs::exists(folder / "config.json")) {
      part("Model", folder, "its files are whole and its shapes fit its config; values are not checked", [&] {
        describe_origin(folder, result);
        describe_model(BaseSource::from_folder(folder));
      });
    } else {
      return false;
    }
    return true;
  }

  void inspect_run(const fs::path& folder) {
    part("Run", folder, "its config loads", [&] { describe_run(folder); });
    const Json listed = Json::parse(dist::on_rank_zero(job_, [&] {
      Json folders = Json::array();
      for (const ListedCheckpoint& checkpoint : list_checkpoints(folder))
        folders.push_back(checkpoint.folder);
      if (folders.empty()) fmt::print("No checkpoint yet\n");
      return folders.dump();
    }));
    for (const Json& checkpoint : listed)
      inspect_checkpoint(checkpoint.get<std::string>(), checkpoint == listed.back());
    const Json folders = Json::parse(dist::on_rank_zero(job_, [&] {
      std::vector<fs::path> all = {saved_base_folder(folder), folder / "adapter", folder / "merged"};
      for (const Output& output : outputs_of(folder)) {
        if (std::ranges::find(all, output.folder) == all.end()) all.push_back(output.folder);
      }
      return Json(all).dump();
    }));
    const std::optional<Origin> result = job_.rank() == 0 ? result_of(folder) : std::nullopt;
    for (const Json& output : folders) inspect_weights(output.get<std::string>(), result);
  }

  void inspect_checkpoint(const fs::path& folder, bool with_settings) {
    std::unique_ptr<Checkpoint> checkpoint;
    std::string damage;
    try {
      checkpoint = verified_checkpoint(job_, folder, damage);
    } catch (const InputError& error) {
      damage = error.what();
    }
    part("Checkpoint", folder, "every checksum matches and its values are finite", [&] {
      if (!checkpoint) throw InputError("{}", damage);
      describe_checkpoint(*checkpoint, with_settings);
    });
  }

  void part(std::string_view kind, const fs::path& folder, std::string_view verdict,
            const std::function<void()>& describe) {
    const std::string fault = dist::on_rank_zero(job_, [&]() -> std::string {
      fmt::print("{} {}\n", kind, printable_line(folder.string()));
      try {
        describe();
      } catch (const InputError& error) {
        show("FAULT", error.what());
        return error.what();
      }
      show("ok", verdict);
      return "";
    });
    std::fflush(stdout);
    if (!fault.empty()) faults_.push_back(fault);
  }

  dist::Job& job_;
  std::vector<std::string> faults_;
};

// The folder given on the command line or, for a config, the checkpoint that checkpoint.from names by path or
// step, else its output folder if that exists, else its model folder.
fs::path chosen_folder(const Arguments& arguments) {
  if (fs::is_directory(arguments.target) && arguments.overrides.empty()) return arguments.target;
  if (arguments.target.empty() && arguments.overrides.empty()) {
    throw InputError("name what to inspect: a run, checkpoint, adapter or model folder, or a run's config");
  }
  const Config config = load_config(arguments.target, arguments.overrides);
  require_one_run(config);
  const CheckpointChoice& from = config.checkpoint.from;
  if (from.kind == CheckpointChoice::Kind::path) return from.path;
  if (from.kind == CheckpointChoice::Kind::step) return checkpoint_folder(config.output, from.step);
  return fs::exists(config.output) || !fs::exists(config.model.path) ? config.output
                                                                     : fs::path(config.model.path);
}

}  // namespace

int inspect_command(dist::Job& job, const Arguments& arguments) {
  const fs::path folder = chosen_folder(arguments);
  if (!fs::exists(folder)) throw InputError("{} does not exist", folder.string());
  if (!is_utf8(folder.string())) throw InputError("the name {} is not UTF-8. Rename it", folder.string());
  Inspection inspection(job);
  if (!inspection.inspect(folder)) {
    throw InputError(
        "{} is not a run, checkpoint, adapter or model folder: it has no config.yaml, manifest.json, "
        "adapter_config.json or config.json",
        folder.string());
  }
  const std::vector<std::string>& faults = inspection.faults();
  if (faults.empty()) return kExitFinished;
  throw InputError("found {} fault(s):\n  {}", faults.size(), fmt::join(faults, "\n  "));
}

}  // namespace upcast
