#include "src/merge/merged_config.h"

#include <algorithm>
#include <set>

#include "src/formats/private_paths.h"
#include "src/support/error.h"
#include "src/support/files.h"

namespace upcast {
namespace {

using kernels::Encoding;
using Method = QuantisationConfig::Method;

bool has_scales(const WrittenWeight& weight) {
  return weight.stored->format.encoding != Encoding::plain;
}

// A layer's experts are one module.
std::string module_of(const std::string& name) {
  constexpr std::string_view kExperts = ".experts";
  const size_t experts = name.find(kExperts);
  return name.substr(0, experts == std::string::npos ? name.rfind('.') : experts + kExperts.size());
}

// transformers finds scales by their names, and under any other method takes the codes for the weights.
Method method_that_reads(const StoredWeight& weight) {
  if (weight.format.encoding == Encoding::nf4) return Method::bitsandbytes;
  return weight.scales.name.ends_with("_scale_inv") ? Method::fp8 : Method::compressed_tensors;
}

// In the words of compressed-tensors.
Json scheme_of(const StoredWeight& weight) {
  Json scheme = {{"type", "float"}, {"num_bits", 8}, {"symmetric", true}, {"dynamic", false}};
  if (weight.scales.shape.size() < 2 && weight.scales.elements() == weight.matrices()) {
    scheme["strategy"] = "tensor";
  } else if (weight.format.block_rows == 1) {
    scheme["strategy"] = "channel";
  } else {
    scheme["strategy"] = "block";
    scheme["block_structure"] = {weight.format.block_rows, weight.format.block_cols};
  }
  return scheme;
}

// For a source whose config.json does not announce its scales, as ModelOpt's, or does so under another
// method.
Json announcement(const BaseSource& source, const std::vector<WrittenWeight>& weights,
                  const StoredWeight& first) {
  const Method method = method_that_reads(first);
  const Json scheme = scheme_of(first);
  for (const WrittenWeight& weight : weights) {
    if (!has_scales(weight)) continue;
    const bool alike = method == Method::bitsandbytes || scheme_of(*weight.stored) == scheme;
    if (method_that_reads(*weight.stored) == method && alike &&
        (method != Method::fp8 || scheme["strategy"] != "channel")) {
      continue;
    }
    throw InputError(
        "merge.dtype: no quantization_config describes how {} stores {}, so transformers would misread the "
        "merge. Set merge.dtype=bf16.",
        source.folder().string(), weight.stored->data.name);
  }
  if (method == Method::bitsandbytes) {
    Json config = make_quantisation_config(Storage::nf4, source.dtype(), {});
    config["bnb_4bit_use_double_quant"] = first.format.nested;
    if (first.data.dtype != at::kByte) config["bnb_4bit_quant_storage"] = torch_dtype_name(first.data.dtype);
    return config;
  }
  if (method == Method::fp8) {
    Json config = make_quantisation_config(
        first.format.dtype == at::kFloat8_e5m2 ? Storage::fp8_e5m2 : Storage::fp8_e4m3, source.dtype(), {});
    config["weight_block_size"] = scheme.value("block_structure", Json());
    return config;
  }
  Json group = {{"targets", Json::array({"Linear"})}, {"weights", scheme}};
  const std::string& name = first.data.name;
  if (source.contains(name.substr(0, name.rfind('.')) + ".input_scale")) {
    group["input_activations"] = {
        {"type", "float"}, {"num_bits", 8}, {"symmetric", true}, {"dynamic", false}, {"strategy", "tensor"}};
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", "float-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", Json::array()}};
}

void describe_quantisation(Json& config, const BaseSource& source, Storage storage,
                           const std::vector<WrittenWeight>& weights) {
  const auto first = std::ranges::find_if(weights, has_scales);
  if (first == weights.end()) {
    config.erase("quantization_config");
    return;
  }
  const Method method = method_that_reads(*first->stored);
  const bool anew = storage != Storage::automatic || method != source.quantisation().method;
  if (anew) {
    config["quantization_config"] = storage == Storage::automatic
                                        ? announcement(source, weights, *first->stored)
                                        : make_quantisation_config(storage, source.dtype(), {});
  }

  std::set<std::string> wide;
  for (const WrittenWeight& weight : weights) {
    const bool matters =
        weight.role == WeightRole::projection || weight.widened || (anew && weight.stored->shape.size() == 2);
    if (matters && !has_scales(weight)) wide.insert(module_of(weight.name));
  }
  // The head is skipped by default only where there is no list.
  const bool narrow_head = std::ranges::any_of(weights, [](const WrittenWeight& weight) {
    return weight.name == "lm_head.weight" && has_scales(weight);
  });
  Json& quantisation = config["quantization_config"];
  if (!narrow_head && (!wide.empty() || lists_skipped_modules(quantisation, method))) wide.insert("lm_head");
  for (const std::string& module : wide) skip_module(quantisation, method, module);
}

// transformers loads a model in the dtype that its config states, or else in that of the first tensor, which
// may be a scale.
void describe_dtype(Json& config, const BaseSource& source, Storage storage) {
  const bool converted = storage != Storage::automatic && !WeightFormat::of(storage).quantised();
  const std::string_view name =
      torch_dtype_name(converted ? WeightFormat::of(storage).dtype : source.dtype());
  const bool stated = config.contains("dtype") || config.contains("torch_dtype");
  if (!stated && (storage != Storage::automatic || config.contains("quantization_config")))
    config["dtype"] = name;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = name;
  }
}

// Some consumers read only config.json. What the run left as it was stays, even if the two files disagree.
void describe_tokens(Json& config, const BaseSource& source, const MergeOptions& options) {
  constexpr const char* kFile = "generation_config.json";
  const auto file = options.tokenizer.find(kFile);
  if (file == options.tokenizer.end()) return;
  const Json run = parse_json(file->second, kFile);
  const Json base =
      fs::exists(source.folder() / kFile) ? read_json(source.folder() / kFile) : source.config();
  const auto changed = [&](const char* key) {
    const Json value = run.value(key, Json());
    const bool was_inherited = base.is_object() && value == base.value(key, Json());
    return !value.empty() && (!was_inherited || options.chosen_tokens.contains(key));
  };
  if (changed("pad_token_id")) config["pad_token_id"] = run.at("pad_token_id");
  if (!changed("eos_token_id")) return;

  const Json& given = run.at("eos_token_id");
  Json stops = given.is_array() ? given : Json::array({given});
  Json& own = config["eos_token_id"];
  if (!own.is_array()) {
    own = stops.front();
    return;
  }
  for (const Json& id : own) {
    if (std::find(stops.begin(), stops.end(), id) == stops.end()) stops.push_back(id);
  }
  own = stops;
}

}  // namespace

Json merged_config(const BaseSource& source, const MergeOptions& options,
                   const std::vector<WrittenWeight>& weights) {
  Json config = without_private_paths(source.config());
  config.merge_patch(options.config_patch);
  // They point to files that a merge does not have. It is the model of transformers' own class that trained.
  for (const char* key : {"auto_map", "custom_pipelines", "configuration_files", "transformers_weights"})
    config.erase(key);
  describe_tokens(config, source, options);
  describe_quantisation(config, source, options.settings.dtype, weights);
  describe_dtype(config, source, options.settings.dtype);
  return config;
}

}  // namespace upcast
