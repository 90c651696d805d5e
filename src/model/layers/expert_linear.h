// One of the two grouped GEMMs of an expert layer, with its adapters: up with any gate, or down.
#pragma once

#include "src/adapter/lora.h"
#include "src/model/layers/experts.h"

namespace upcast {

class ExpertLinear {
 public:
  enum class Kind { up, down };
  // `outer` is the width of an expert's input and output.
  ExpertLinear(Builder& builder, const ExpertsSpec& spec, Kind kind, int64_t outer);

  // The rows of `x` are sorted by expert. `ends` is as kernels::Routing has it, for the pass's own experts.
  at::Tensor forward(const StagePass& pass, const at::Tensor& x, const at::Tensor& ends) const;
  // `x` may be left undefined unless needs_input().
  at::Tensor backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& ends,
                      const at::Tensor& dy) const;
  bool needs_input(const StagePass& pass) const {
    return pass.own(copies_) || !pass.own(lora_).members.empty();
  }
  int64_t spare(const StagePass& pass) const { return pass.own(lora_).members.empty() ? 0 : pass.spare; }
  // Per row of `x`.
  Footprint footprint(const StagePass& pass) const { return pass.own(lora_).footprint(pass); }

 private:
  void add_edits(AdapterSet& set, int64_t parts) const;
  std::span<const WeightId> own_weights(const StagePass& pass) const;
  at::Tensor own_rows(const StagePass& pass, const at::Tensor& of_all) const;
  // The experts' own product, without adapters. Its `parts` point into `weights`.
  kernels::Linear base_of(const StagePass& pass, const at::Tensor& ends,
                          std::vector<kernels::Matrix>& weights) const;
  void probe_weights(const StagePass& pass, const at::Tensor& ends) const;

  std::string name_;
  int64_t count_;
  bool transposed_;
  std::vector<WeightId> weights_;    // expert by expert; gate and up are apart in per-expert files
  PerSet<const Parameter*> copies_;  // [experts, out, in], under modules_to_save
  PerSet<LoraGroup> lora_;           // of one member, or none
  ModuleWeight bias_;
};

}  // namespace upcast
