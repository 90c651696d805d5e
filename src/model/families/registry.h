// From a config.json to its family and its ModelSpec.
#pragma once

#include "src/base/source.h"
#include "src/model/families/family.h"

namespace upcast {

// In the order of their types.
const std::vector<Family>& all_families();
const Family* find_family(const Json& config);  // null if there is none
// Throws InputError, listing the supported types, if there is none.
const Family& family_of(const HfConfig& config);

// `config` with the spellings of each value made to agree. Nothing is refused here, not even an unknown
// family.
Json settled_config(Json config);
// With that config, and with its family's names for the files' tensors.
BaseSource with_settled_config(BaseSource source);
// The text model's settings: `config` itself, or those within a wrapper's.
Json text_settings(const Json& config);

// Refuses, by name, a family or a setting that changes the maths and is not supported.
ModelSpec read_model_spec(const Json& config);

// The most tokens that the model was made for, unless it has no such limit. `spec` is that of `config`.
std::optional<int64_t> model_context(const ModelSpec& spec, const Json& config);

}  // namespace upcast
