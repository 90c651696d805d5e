// A model folder can hold settings or tensors that its family does not use. transformers silently ignores
// them, and so computes another model than the folder describes. Upcast refuses such a folder, except in runs
// that began with checkpoint format version 1, which had no such checks.
#pragma once

#include "src/base/layout.h"
#include "src/model/spec.h"

namespace upcast {

// Throws InputError, naming the key or the file. Needs no weights.
void refuse_contradictions(const ModelSpec& spec, const BaseSource& source);

// Throws InputError if only some layers use sliding-window attention, in a family where transformers applies
// the window to all of them.
void refuse_mixed_windows(const ModelSpec& spec, const Json& config);

// The layers' weights and biases that are in the files, but that the config leaves out of the model. Every
// weight of the model must already have been added to `layout`.
std::vector<std::string> stray_tensors(const ModelSpec& spec, const BaseLayout& layout);
void refuse_stray_tensors(const ModelSpec& spec, const BaseLayout& layout);

}  // namespace upcast
