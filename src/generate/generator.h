// Answers prompts on all the ranks, with a base that is already loaded. It holds no memory between calls, and
// changes nothing that training depends on.
#pragma once

#include <functional>

#include "src/engine/walker.h"
#include "src/generate/scheduler.h"

namespace upcast {

// Collective: rank 0's prompts, on every rank.
std::vector<Ids> share_prompts(dist::Job& job, std::span<const Ids> on_rank_zero);

struct Generator {
  Walker& walker;
  const Config& config;  // its `generate` section decides, but for the endings
  Endings endings;
  bool beside_training = false;  // an optimizer's state then takes memory too

  // Asked once a step. If it is true on any rank, the call returns with some answers unfinished.
  std::function<bool()> should_stop;
  // Called on every rank after each step, with all the answers so far.
  std::function<void(const std::vector<Answer>&)> after_step;

  // Collective. Every rank passes the same prompts, none of them empty, and gets all the answers. A prompt's
  // random numbers depend on generate.seed, on `first_index` plus its index, and on the place in its answer.
  std::vector<Answer> answer(const AdapterSet& set, std::span<const Ids> prompts,
                             int64_t first_index = 0) const;
};

}  // namespace upcast
