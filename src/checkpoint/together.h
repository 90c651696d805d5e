// Work that each rank does alone, and whose outcome all of them share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dist/job.h"

namespace upcast {

// Collective. Returns what `work` returned on each rank. If it threw on any, the lowest such rank's error is
// thrown on all, as an InputError or a StoppedError if it was one and as a SystemError otherwise.
std::vector<std::string> together(dist::Job& job, const std::function<std::string()>& work);

// The same, for work that only rank 0 does.
std::string on_rank_zero(dist::Job& job, const std::function<std::string()>& work);

// Collective: what rank 0 sees, where hosts may see a shared file system differently.
bool rank_zero_finds(dist::Job& job, const std::function<bool()>& question);

}  // namespace upcast
