// A run that began in checkpoint version 1 must keep its model, and that release overlooked some spellings.
#pragma once

#include "src/support/json.h"

namespace upcast {

// `config` without the values that were overlooked then.
Json config_as_first_read(Json config);

}  // namespace upcast
