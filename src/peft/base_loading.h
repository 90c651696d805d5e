// Python that makes transformers hold a base as Upcast held it, for an adapter's card.
#pragma once

#include "src/base/layout.h"
#include "src/model/tables/token_tables.h"
#include "src/peft/peft_folder.h"

namespace upcast {

// `adapter` is as it is exported.
BaseLoading base_loading(const ModelSpec& spec, const BaseLayout& layout, const AdapterConfig& adapter,
                         const TokenTables& tables);

}  // namespace upcast
