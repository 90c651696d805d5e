#include "src/peft/joining.h"

#include <ATen/ops/cat.h>

#include "src/adapter/decomposition.h"

namespace upcast {
namespace {

// The axis of the rank, if the key is that of a factor.
std::optional<int64_t> rank_axis(const std::string& key) {
  if (key.ends_with(".lora_A.weight")) return 0;
  return key.ends_with(".lora_B.weight") ? std::optional(1) : std::nullopt;
}

}  // namespace

void join_shifts(PeftExport& contents) {
  for (auto& [key, tensor] : contents.tensors) {
    const std::optional<int64_t> axis = rank_axis(key);
    if (!axis) continue;
    const at::Tensor shift = contents.tensors.at(key + kShiftEnding);
    contents.tensors.erase(key + kShiftEnding);
    tensor = at::cat({tensor.to(at::kCPU, at::kFloat), *axis == 0 ? shift : shift.neg()}, *axis).contiguous();
  }
  AdapterConfig& config = contents.adapter;
  config.r *= 2;
  config.lora_alpha *= 2;
  config.use_rslora = false;
  config.rank_pattern.clear();
  config.alpha_pattern.clear();
}

// A factor of another shape is refused later, with every other tensor that does not fit.
void split_shifts(NamedTensors& tensors) {
  for (auto& [key, tensor] : tensors) {
    const std::optional<int64_t> axis = rank_axis(key);
    if (!axis || tensor.dim() != 2) continue;
    const std::vector<at::Tensor> halves = tensor.tensor_split(2, *axis);
    tensors[key + kShiftEnding] = *axis == 0 ? halves[1] : halves[1].neg();
    tensor = halves[0];
  }
}

}  // namespace upcast
