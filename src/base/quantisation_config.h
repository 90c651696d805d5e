// The quantization_config of a config.json.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/precision/precision.h"
#include "src/support/json.h"

namespace upcast {

struct QuantisationConfig {
  enum class Method { none, fp8, compressed_tensors, bitsandbytes };
  Method method = Method::none;
  // What the config announces, one for each group of modules; the tensors themselves have the last word. A
  // block side of 0 spans the matrix.
  std::vector<WeightFormat> formats;
  bool power_of_two_scales = false;  // ue8m0
};

// Throws InputError, naming the key, for anything but fp8 weights and bitsandbytes' NF4.
QuantisationConfig read_quantisation_config(const Json& model_config, std::string_view location);

// The quantization_config for a model whose projections are WeightFormat::of(storage), and whose modules
// `skipped` are not quantised.
Json make_quantisation_config(Storage storage, at::ScalarType model_dtype,
                              const std::vector<std::string>& skipped);

bool lists_skipped_modules(const Json& quantization_config, QuantisationConfig::Method method);
// Adds `module` to the list of those that are not quantised.
void skip_module(Json& quantization_config, QuantisationConfig::Method method, const std::string& module);

// `dtype` or `torch_dtype`: bf16 if it is an 8-bit type. Without either, bf16 for a quantised model, else
// fp32.
at::ScalarType config_dtype(const Json& model_config);
// As config.json spells it: "bfloat16".
std::string_view torch_dtype_name(at::ScalarType dtype);

}  // namespace upcast
