// One step of generation on this rank: a walk through the stages and the head, and the choice of tokens.
#pragma once

#include "src/engine/walker.h"
#include "src/generate/scheduler.h"

namespace upcast {

class Stepper {
 public:
  // The set's parameters must not change while this lives.
  Stepper(Walker& walker, const AdapterSet& set, Caches caches, const kernels::Sampling& sampling);

  // Collective. `steps` has every rank's. Returns a token for each row of this rank's, drawn with that row's
  // key. It waits for the device once, and for each layer whose experts are divided.
  std::vector<int64_t> run(std::span<const Step> steps, std::span<const int64_t> keys);

 private:
  struct Lane;
  StagePass pass_over(const UnitView& weights);
  void forward(const PlacedStage& stage, const StagePass& pass, std::span<std::optional<Lane>> lanes) const;
  at::Tensor walk(std::span<const Visit> visits, std::span<std::optional<Lane>> lanes);

  const Platform& platform_;
  const Model& model_;
  FrozenBase& base_;
  int64_t spare_;
  int64_t lanes_at_once_;
  std::optional<ExpertGroup> experts_;
  const AdapterSet& set_;
  Caches caches_;
  kernels::Sampling sampling_;
  Packer packer_;
  std::vector<Visit> visits_;
  std::vector<Visit> decoder_visits_;  // without the encoder's
  std::map<const void*, at::Tensor> constants_;
};

}  // namespace upcast
