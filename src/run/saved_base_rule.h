// When the copy in OUTPUT/base stands in for model.path.
#pragma once

#include "src/run/choose_adapter.h"

namespace upcast {

// Whether model.path and model.revision are what the run recorded, and neither is allowed to change.
bool stays_on_its_commit(const ChosenAdapter& chosen);

// Decided from local files alone, so a failed download is never the reason. True if model.path is what the
// run recorded and either that folder is gone, or it is a Hub model whose weights have left the cache and the
// copy can do all that this command asks. Throws InputError for a missing folder that the run did not record.
bool uses_saved_base(const ChosenAdapter& chosen);

}  // namespace upcast
