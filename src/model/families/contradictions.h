// A folder can state what its family has no place for. transformers then computes another model without a
// word, so Upcast refuses the folder. Runs that began in checkpoint version 1 go on as they were.
#pragma once

#include "src/base/layout.h"
#include "src/model/spec.h"

namespace upcast {

// Throws InputError, naming the key or the file. Needs no weights.
void refuse_contradictions(const ModelSpec& spec, const BaseSource& source);

// Throws InputError if only some layers slide, in a family where transformers has one window for all.
void refuse_mixed_windows(const ModelSpec& spec, const Json& config);

// The weights and biases of layers that are stored, but that the config leaves out of the model. `layout` is
// complete.
std::vector<std::string> stray_tensors(const ModelSpec& spec, const BaseLayout& layout);
void refuse_stray_tensors(const ModelSpec& spec, const BaseLayout& layout);

}  // namespace upcast
