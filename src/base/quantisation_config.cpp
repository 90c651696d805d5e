#include "src/base/quantisation_config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/support/error.h"

namespace upcast {
namespace {

using Method = QuantisationConfig::Method;

// An object of the config, which knows its own path for messages. Null counts as absent.
class Section {
 public:
  Section(const Json& json, std::string path) : json_(&json), path_(std::move(path)) {
    if (!json.is_object()) throw InputError("{} is {}, but must be an object.", path_, brief(json));
  }

  const Json& json() const { return *json_; }
  Section section(const std::string& key) const { return {get(key), path_ + "." + key}; }
  const Json& get(const std::string& key) const {
    static const Json absent;
    const auto found = json_->find(key);
    return found == json_->end() ? absent : *found;
  }

  [[noreturn]] void refuse(const std::string& key, const Json& value, std::string_view readable) const {
    throw InputError(
        "{}.{} is {}, but Upcast reads only {}. Use the model's 16-bit weights, with model.storage=nf4 or "
        "fp8_e4m3 to quantise them while loading.",
        path_, key, brief(value), readable);
  }

  // `fallback` is what an absent key means.
  Json one_of(const std::string& key, const Json& fallback, const std::vector<Json>& readable) const {
    const Json& value = get(key).is_null() ? fallback : get(key);
    if (std::ranges::find(readable, value) != readable.end()) return value;
    std::vector<std::string> names;
    names.reserve(readable.size());
    for (const Json& choice : readable) names.push_back(choice.dump());
    refuse(key, value, fmt::format("{}", fmt::join(names, " or ")));
  }

  void require_empty(const std::string& key) const {
    if (!get(key).empty()) refuse(key, get(key), "models without it");
  }

  WeightFormat blocks(const std::string& key, at::ScalarType dtype) const {
    const Json& sides = get(key);
    const auto is_side = [](const Json& side) {
      return side.is_number_integer() && side > 0 && side < 1 << 30;
    };
    if (!sides.is_array() || sides.size() != 2 || !std::all_of(sides.begin(), sides.end(), is_side)) {
      refuse(key, sides, "two positive integers");
    }
    return {kernels::Encoding::scaled, dtype, sides[0].get<int64_t>(), sides[1].get<int64_t>()};
  }

 private:
  const Json* json_;
  std::string path_;
};

QuantisationConfig read_fp8(const Section& config) {
  const Json type = config.one_of("fmt", "e4m3", {"e4m3", "e4m3fn", "float8_e4m3fn", "e5m2"});
  const at::ScalarType dtype = type == "e5m2" ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
  config.one_of("activation_scheme", "dynamic", {"dynamic", "static"});
  const bool per_tensor = config.get("weight_block_size").is_null();
  return {Method::fp8,
          {per_tensor ? WeightFormat{kernels::Encoding::scaled, dtype}
                      : config.blocks("weight_block_size", dtype)},
          config.one_of("scale_fmt", "float", {"float", "ue8m0"}) == "ue8m0"};
}

QuantisationConfig read_compressed_tensors(const Section& config) {
  config.one_of("format", nullptr, {"float-quantized", "naive-quantized"});
  config.require_empty("transform_config");
  if (!config.get("sparsity_config").empty())
    config.section("sparsity_config").one_of("format", "dense", {"dense"});
  QuantisationConfig result{Method::compressed_tensors};
  const Section groups = config.section("config_groups");
  for (const auto& group : groups.json().items()) {
    const Section weights = groups.section(group.key()).section("weights");
    weights.one_of("type", "int", {"float"});
    weights.one_of("num_bits", 8, {8});
    weights.one_of("symmetric", true, {true});
    const Json strategy = weights.one_of("strategy", "tensor", {"tensor", "channel", "block"});
    result.formats.push_back(strategy == "block" ? weights.blocks("block_structure", at::kFloat8_e4m3fn)
                                                 : WeightFormat{kernels::Encoding::scaled, at::kFloat8_e4m3fn,
                                                                strategy == "channel" ? 1 : 0});
  }
  return result;
}

QuantisationConfig read_bitsandbytes(const Section& config) {
  config.one_of("load_in_8bit", false, {false});
  config.one_of("bnb_4bit_quant_type", "fp4", {"nf4"});
  WeightFormat format = WeightFormat::of(Storage::nf4);
  format.nested = config.one_of("bnb_4bit_use_double_quant", false, {false, true}).get<bool>();
  return {Method::bitsandbytes, {format}};
}

const char* skip_key(const Json& config, Method method) {
  if (method != Method::fp8) return method == Method::bitsandbytes ? "llm_int8_skip_modules" : "ignore";
  const bool other_spelling =
      config.contains("ignored_layers") && config.value("modules_to_not_convert", Json()).is_null();
  return other_spelling ? "ignored_layers" : "modules_to_not_convert";
}

}  // namespace

QuantisationConfig read_quantisation_config(const Json& model_config, std::string_view location) {
  const auto found = model_config.find("quantization_config");
  if (found == model_config.end() || found->is_null()) return {};
  const Section config(*found, fmt::format("{}: quantization_config", location));
  const Json method = config.one_of("quant_method", nullptr, {"fp8", "compressed-tensors", "bitsandbytes"});
  if (method == "fp8") return read_fp8(config);
  return method == "bitsandbytes" ? read_bitsandbytes(config) : read_compressed_tensors(config);
}

Json make_quantisation_config(Storage storage, at::ScalarType model_dtype,
                              const std::vector<std::string>& skipped) {
  const WeightFormat format = WeightFormat::of(storage);
  if (storage == Storage::nf4) {
    return {{"quant_method", "bitsandbytes"},
            {"load_in_4bit", true},
            {"load_in_8bit", false},
            {"bnb_4bit_quant_type", "nf4"},
            {"bnb_4bit_use_double_quant", format.nested},
            {"bnb_4bit_compute_dtype", torch_dtype_name(model_dtype)},
            {"bnb_4bit_quant_storage", "uint8"},
            {"llm_int8_skip_modules", skipped}};
  }
  return {{"quant_method", "fp8"},
          {"fmt", storage == Storage::fp8_e5m2 ? "e5m2" : "e4m3"},
          {"activation_scheme", "dynamic"},
          {"weight_block_size", {format.block_rows, format.block_cols}},
          {"modules_to_not_convert", skipped}};
}

bool lists_skipped_modules(const Json& quantization_config, Method method) {
  return quantization_config.value(skip_key(quantization_config, method), Json()).is_array();
}

void skip_module(Json& quantization_config, Method method, const std::string& module) {
  const auto add_to = [&](Json& list) {
    if (!list.is_array()) list = Json::array();
    if (std::find(list.begin(), list.end(), Json(module)) == list.end()) list.push_back(module);
  };
  add_to(quantization_config[skip_key(quantization_config, method)]);
  // Where a config has both spellings, vLLM takes this one.
  if (method == Method::fp8 && !quantization_config.value("ignored_layers", Json()).empty())
    add_to(quantization_config["ignored_layers"]);
}

at::ScalarType config_dtype(const Json& model_config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    const auto found = model_config.find(key);
    if (found == model_config.end() || !found->is_string()) continue;
    const auto name = found->get<std::string>();
    if (name == "float16") return at::kHalf;
    return name == "bfloat16" || name.starts_with("float8") ? at::kBFloat16 : at::kFloat;
  }
  return model_config.value("quantization_config", Json()).is_null() ? at::kFloat : at::kBFloat16;
}

std::string_view torch_dtype_name(at::ScalarType dtype) {
  return dtype == at::kHalf ? "float16" : dtype == at::kBFloat16 ? "bfloat16" : "float32";
}

}  // namespace upcast
