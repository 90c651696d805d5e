// The adapter's defaults that depend on the model.
#pragma once

#include "src/config/config.h"
#include "src/model/spec.h"

namespace upcast {

// For a new run without a starting adapter. It changes only settings that the user did not set.
void default_adapter_for(const ModelSpec& spec, Config& config);

}  // namespace upcast
