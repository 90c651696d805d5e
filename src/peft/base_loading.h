// Generates Python for an adapter's model card, which loads the base in transformers with the same weight
// values that training used, quantisation included.
#pragma once

#include "src/base/layout.h"
#include "src/model/tables/token_tables.h"
#include "src/peft/peft_folder.h"

namespace upcast {

// `adapter` is as it is exported.
BaseLoading base_loading(const ModelSpec& spec, const BaseLayout& layout, const AdapterConfig& adapter,
                         const TokenTables& tables);

}  // namespace upcast
