// What a config.json says of how its weights are stored.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/base/codecs/format.h"
#include "src/support/json.h"

namespace upcast {

struct QuantisationConfig {
  std::string method;  // quant_method; empty without a quantization_config
  // What the config announces, one for each group of modules; the tensors themselves have the last word. A
  // block side of 0 spans the matrix.
  std::vector<WeightFormat> formats;
  bool power_of_two_scales = false;  // ue8m0
  // The modules that it leaves unquantised, as it lists them: names, globs, or "re:" and a regular
  // expression.
  std::vector<std::string> skipped;
};

// Throws InputError, naming the key, for anything that no codec reads.
QuantisationConfig read_quantisation_config(const Json& model_config, std::string_view location);

// The same from the contents of ModelOpt's own file, as far as that names an algorithm which a codec knows.
QuantisationConfig read_modelopt_hint(const Json& file);

// Whether one of config.skipped fits `module`, or a module that contains it.
bool skips(const QuantisationConfig& config, const std::string& module);

// `dtype` or `torch_dtype`, with bf16 for an 8-bit type. Without either key, a quantised model is bf16 and
// any other fp32.
at::ScalarType config_dtype(const Json& model_config);

}  // namespace upcast
