// The config of a command that runs on several ranks.
#pragma once

#include <span>

#include "src/cli/commands.h"
#include "src/config/config.h"

namespace upcast {

// Collective. Throws InputError unless every rank has read the same config. It also sets the job's timeout.
Config shared_config(dist::Job& job, const Arguments& arguments);

// Throws InputError for a sweep, and says where its members are.
void require_one_run(const Config& config);

// A parallel.expert_size that was meant for another job gives way to `auto`, unless `is_binding`.
void fit_expert_size(Config& config, int ranks, bool is_binding);

// The members of a sweep, or else the config itself.
std::span<const Config> runs_of(const Config& config);

}  // namespace upcast
