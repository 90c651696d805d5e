#include "src/peft/peft_folder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <sstream>

#include "src/config/settings.h"
#include "src/peft/adapter_card.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";
constexpr const char* kRecordKey = "upcast";    // in the weights' metadata
constexpr const char* kFoldingKey = "folding";  // in the record
// A safetensors file, named so that no other tool mistakes it for weights.
constexpr const char* kRemaindersFile = "fold_remainders.upcast";
// The PEFT release whose formats are written. PEFT chooses how to read experts and OFT
// weights by this version.
constexpr const char* kPeftVersion = "0.22.0";

std::string peft_type_name(AdapterType type) {
  std::string name(choice_name(type));
  for (char& c : name) c = static_cast<char>(std::toupper(c));
  return name;
}

std::string text_or_empty(const Json& config, const char* key) {
  return config.contains(key) && config[key].is_string() ? config[key].get<std::string>() : "";
}

AdapterType read_type(const Json& config, const std::string& source) {
  using enum AdapterType;
  for (const AdapterType type : {lora, loha, lokr, oft}) {
    if (text_or_empty(config, "peft_type") == peft_type_name(type)) return type;
  }
  throw InputError("{}: peft_type is {}. Upcast supports LORA, LOHA, LOKR and OFT", source,
                   brief(config.value("peft_type", Json())));
}

std::array<int, 3> read_version(const Json& config) {
  std::array<int, 3> version = {};
  std::istringstream parts(text_or_empty(config, "peft_version"));
  for (int& part : version) (parts >> part).ignore();
  return version;
}

// A setting that Upcast has no key for is harmless if it is off, or if it cannot affect a trained adapter.
// Anything else is refused, so the options of later PEFT releases are too.
bool is_harmless(const std::string& key, const Json& value) {
  static const std::set<std::string> without_effect = {
      // Descriptions.
      "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_type", "peft_version", "revision",
      "runtime_config", "unsloth_fixed",
      // Detected per layer by PEFT, or only for convolutions.
      "fan_in_fan_out", "use_effective_conv2d",
      // Only affect initialisation.
      "eva_config", "init_weights",
      // Options of features that other keys turn on.
      "eps", "megatron_core", "qalora_group_size", "rank_dropout_scale"};
  if (value.empty() || value == false || value == 0 || without_effect.contains(key)) return true;
  if (key == "task_type") return value == "CAUSAL_LM" || value == "SEQ_2_SEQ_LM" || value == "SEQ_CLS";
  return false;
}

Json read_record(const fs::path& folder) {
  if (!fs::exists(folder / kWeightsFile)) return {};
  const SafetensorsFile weights(folder / kWeightsFile);
  const auto found = weights.metadata().find(kRecordKey);
  if (found == weights.metadata().end()) return {};
  Json record = parse_json(found->second, "the metadata of " + weights.location());
  if (!record.is_object()) {
    throw InputError("{}: the metadata under '{}' is not a JSON object", weights.location(), kRecordKey);
  }
  return record;
}

// Replaces the exported (folded) settings with those that were trained with. If the user has edited
// adapter_config.json since, say to lower lora_alpha, the file's settings stay.
void restore_trained_settings(PeftConfig& config, const std::string& source) {
  if (!config.record.contains(kFoldingKey)) return;
  const Json folding = config.record[kFoldingKey];
  config.record.erase(kFoldingKey);
  if (!folding.is_object() || !folding.value("trained", Json()).is_object() ||
      !folding.value("written", Json()).is_object() || !folding.value("tensors", Json()).is_array()) {
    throw InputError("the weights beside {} have damaged metadata. Copy the adapter again", source);
  }
  const Json now = adapter_settings(config.adapter);
  for (const auto& written : folding["written"].items()) {
    if (now.value(written.key(), Json()) != written.value()) return;
  }
  config.adapter = parse_adapter_settings(folding["trained"], source);
  config.folding = folding;
}

}  // namespace

PeftConfig read_peft_config(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / kConfigFile, ignored)) {
    throw InputError("{} is not a PEFT adapter folder: it has no {}", folder.string(), kConfigFile);
  }
  const std::string source = (folder / kConfigFile).string();
  const Json config = read_json(folder / kConfigFile);
  const AdapterType type = read_type(config, source);
  const Json shared = adapter_settings({.type = type});

  // Where PEFT's defaults differ from Upcast's.
  Json settings = {{"type", choice_name(type)}, {"target_modules", Json::array()}};
  if (type == AdapterType::lora) settings.update({{"r", 8}, {"lora_alpha", 8}});

  std::vector<std::string> unsupported;
  for (const auto& [key, value] : config.get_ref<const Json::object_t&>()) {
    bool supported = shared.contains(key) && key != "type";
    if (key == "init_lora_weights" && value != "gaussian") {
      // These only choose the initial values. The other methods rewrite the base's weights,
      // or freeze a factor.
      if (value.is_boolean() || value == "eva" || value == "orthogonal") continue;
      supported = false;
    }
    if (supported && !value.is_null()) settings[key] = value;
    if (!supported && !is_harmless(key, value))
      unsupported.push_back(fmt::format("{}: {}", key, brief(value)));
  }
  if (!unsupported.empty()) {
    throw InputError("{} has settings that Upcast does not support and that may change the maths: {}", source,
                     fmt::join(unsupported, ", "));
  }

  PeftConfig result{parse_adapter_settings(settings, source),
                    text_or_empty(config, "base_model_name_or_path"), read_version(config),
                    read_record(folder)};
  const bool old_series = result.adapter.use_cayley_neumann && result.peft_version < std::array{0, 18, 0};
  if (type == AdapterType::oft && (old_series || !config.contains("oft_block_size"))) {
    throw InputError(
        "{} is an OFT adapter from before PEFT 0.18, which changed what its weights mean. Train it again",
        source);
  }
  result.scores = text_or_empty(config, "task_type") == "SEQ_CLS";
  if (result.scores) leave_out_score_head(result.adapter);
  restore_trained_settings(result, source);
  return result;
}

SafetensorsFile open_peft_weights(const fs::path& folder) {
  if (!fs::exists(folder / kWeightsFile) && fs::exists(folder / "adapter_model.bin")) {
    throw InputError(
        "{} has its weights in adapter_model.bin, and Upcast reads only safetensors. Convert them: load the "
        "adapter in PEFT and call save_pretrained",
        folder.string());
  }
  return SafetensorsFile(folder / kWeightsFile);
}

NamedTensors read_peft_tensors(const fs::path& folder) {
  return open_peft_weights(folder).read_group("");
}

NamedTensors read_fold_remainders(const fs::path& folder) {
  if (!fs::exists(folder / kRemaindersFile)) return {};
  return SafetensorsFile(folder / kRemaindersFile).read_group("");
}

PeftConfig adopt_init_from(Config& config) {
  const fs::path folder = config.adapter.init_from.value();
  PeftConfig peft = read_peft_config(folder);
  adopt_adapter(config, peft.adapter, "the adapter in " + folder.string());
  return peft;
}

void write_peft_files(const fs::path& folder, const PeftExport& contents) {
  const PublishedBase base = publish_base(contents.base_model, contents.revision);
  Json settings = adapter_settings(contents.adapter);
  settings.erase("type");
  settings.erase("loftq_config.loftq_iter");
  if (contents.scores) settings["modules_to_save"].push_back("score");
  Json config = {{"peft_type", peft_type_name(contents.adapter.type)},
                 {"peft_version", kPeftVersion},
                 {"task_type", contents.scores            ? "SEQ_CLS"
                               : contents.encoder_decoder ? "SEQ_2_SEQ_LM"
                                                          : "CAUSAL_LM"},
                 {"base_model_name_or_path", base.name},
                 {"revision", base.revision.empty() ? Json() : Json(base.revision)},
                 {"inference_mode", true}};
  if (contents.adapter.type == AdapterType::lora || contents.adapter.type == AdapterType::oft) {
    config["fan_in_fan_out"] = contents.fan_in_fan_out && contents.adapter.target_parameters.empty();
  }
  for (const auto& [key, value] : settings.get_ref<const Json::object_t&>()) {
    // PEFT's "unset" is null, but for target_modules that would mean its default targets.
    config[key] = value == Json::array() && key != "target_modules" ? Json() : value;
  }

  write_file(folder / kConfigFile, json_text(config));
  write_file(folder / "README.md", adapter_card(folder, contents, base));
  if (!contents.remainders.empty()) write_safetensors(folder / kRemaindersFile, contents.remainders);

  Json record = contents.record;
  if (!contents.folding.is_null()) record[kFoldingKey] = contents.folding;
  SafetensorsMetadata metadata;
  if (!record.is_null()) metadata[kRecordKey] = record.dump(-1, ' ', false, Json::error_handler_t::replace);
  write_safetensors(folder / kWeightsFile, contents.tensors, metadata);
}

}  // namespace upcast
