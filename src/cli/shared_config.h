// The config of a command that runs on several ranks.
#pragma once

#include "src/cli/commands.h"
#include "src/config/config.h"

namespace upcast {

// Collective. Throws InputError unless every rank has read the same config. It also sets the job's timeout.
Config shared_config(dist::Job& job, const Arguments& arguments);

}  // namespace upcast
