// Which keys of config.json to look at when a tensor does not fit it.
#pragma once

#include <string>

#include "src/support/json.h"

namespace upcast {

// Those that decide whether the model has the tensor, and those that decide its shape, for a message:
// "`num_hidden_layers` (3), `model_type` (\"llama\")".
std::string keys_deciding_presence(const Json& config, const std::string& tensor);
std::string keys_deciding_shape(const Json& config, const std::string& tensor);

}  // namespace upcast
