// One of the two products of an expert layer, for all its experts: gate_up_proj or down_proj.
#pragma once

#include <optional>
#include <span>

#include "src/adapter/expert_lora.h"
#include "src/model/builder.h"

namespace upcast {

class ExpertLinear {
 public:
  enum class Kind { gate_up, down };
  ExpertLinear(Builder& builder, const ExpertsSpec& spec, Kind kind);

  // The rows of `x` are sorted by expert, counts[e] of them for expert e.
  at::Tensor forward(const StagePass& pass, const at::Tensor& x, std::span<const int64_t> counts) const;
  at::Tensor backward(const StagePass& pass, const at::Tensor& x, std::span<const int64_t> counts,
                      const at::Tensor& dy) const;

 private:
  at::Tensor base_product(const StagePass& pass, const at::Tensor& x, std::span<const int64_t> counts,
                          kernels::Direction direction) const;

  std::string name_;
  std::vector<WeightId> weights_;       // expert by expert; gate and up are apart in per-expert files
  const Parameter* trained_ = nullptr;  // [experts, out, in], under modules_to_save
  std::optional<ExpertLora> lora_;
};

// The name in the files of a tensor that is `name` under the layer's module, such as "gate.weight".
std::string expert_layer_tensor(const BaseSource& source, const ExpertsSpec& spec, const std::string& name);

}  // namespace upcast
