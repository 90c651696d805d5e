// AdamW on the adapter's flat buffers, with fp32 or 8-bit moments. The moments are replicated, or each rank
// owns a range of them, updates that range of the values, and all-gathers the rest (as ZeRO-1 does).
#pragma once

#include <array>

#include "dist/placement.h"
#include "src/adapter/parameters.h"
#include "src/checkpoint/checkpoint_writer.h"
#include "src/engine/platform.h"

namespace upcast {

class Optimizer {
 public:
  Optimizer(const Platform& platform, const Config& config, const Parameters& parameters);

  // Unscales the summed gradients, clips them by their norm, and applies AdamW. It is collective if the
  // moments are sharded over the ranks (parallel.shard_optimizer).
  void step(int64_t step, double learning_rate, double loss_scale, double gradient_norm);

  // The moments, parameter by parameter, so that a job with any number of ranks can read them.
  std::vector<SavedTensor> saved() const;
  void restore(const Checkpoint& checkpoint);

 private:
  // Calls `visit` with this rank's part of each tensor that a checkpoint holds for the optimizer.
  void for_each_part(const std::function<void(SavedTensor)>& visit) const;

  const Platform& platform_;
  OptimizerConfig config_;
  const Parameters& parameters_;
  dist::StatePlacement placement_;                  // of the moments
  dist::Range mine_;                                // the range of the flat buffers that this rank updates
  std::vector<std::pair<dist::Range, bool>> runs_;  // within mine_; true where weights decay
  std::array<kernels::Moment, 2> moments_;          // of mine_
};

}  // namespace upcast
