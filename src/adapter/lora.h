// LoRA: y += scale * B A dropout(x), computed beside the frozen product and added in place.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/adapter/adapter.h"
#include "src/adapter/pass.h"

namespace upcast {

struct LoraFactors {
  const Parameter* a = nullptr;     // [r, in]
  const Parameter* b = nullptr;     // [out, r]
  const Parameter* bias = nullptr;  // [out], with lora_bias
  float scale = 1;
  int64_t column = 0;  // where the module's output starts in a fused product

  int64_t rank() const { return a->shape[0]; }
  at::Tensor delta() const;  // fp32 [out, in]
};

// The LoRAs of modules that read the same input. Their A matrices are adjacent, and act as one.
struct LoraGroup {
  std::vector<LoraFactors> members;
  float dropout = 0;  // only in a group of one, because each module has its own mask
  uint64_t dropout_key = 0;

  // Adds to the members' columns of `y`, or sets them.
  void forward(const Pass& pass, const at::Tensor& x, const at::Tensor& y, bool accumulate = true) const;
  // Adds to the factors' gradients and to `dx`.
  void backward(const Pass& pass, const at::Tensor& x, const at::Tensor& dy, const at::Tensor& dx) const;
};

// A module, and where its output starts.
using PlacedLinear = std::pair<LinearShape, int64_t>;

// In as few groups as dropout and alignment allow. Members keep the order of `modules`.
std::vector<LoraGroup> add_lora(Adapter& adapter, std::span<const PlacedLinear> modules);

float lora_scale(const Adapter& adapter, const std::string& module);
Initialiser lora_a_initialiser(const Adapter& adapter, int64_t rank);

}  // namespace upcast
