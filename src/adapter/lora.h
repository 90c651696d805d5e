// LoRA: y += scale * B A dropout(x).
#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/adapter/adapter_set.h"
#include "src/pass/pass.h"

namespace upcast {

// On a parameter [experts, out, in], `a` and `b` have a leading dimension of experts.
struct LoraFactors {
  const Parameter* a = nullptr;     // [r, in]
  const Parameter* b = nullptr;     // [out, r]
  const Parameter* bias = nullptr;  // [out], with lora_bias
  float scale = 1;
  int64_t column = 0;  // the module's first output column in the fused GEMM
  uint64_t dropout_key = 0;

  int64_t rank() const { return a->shape[a->shape.size() - 2]; }
  at::Tensor delta() const;                                   // fp32 [out, in]
  at::Tensor delta(int64_t expert, at::Device device) const;  // from Parameter::whole
  kernels::LowRank operands(const Pass& pass) const;
};

// The LoRAs of modules that read the same input. It may be empty.
struct LoraGroup {
  std::vector<LoraFactors> members;
  float dropout = 0;

  // Runs the frozen GEMM `base` with every member's LoRA term added.
  kernels::LinearResult forward(const Pass& pass, const at::Tensor& x, kernels::Linear base) const;
  // Adds to the factors' gradients, and returns that of `x`.
  at::Tensor backward(const Pass& pass, const at::Tensor& x, const at::Tensor& dy,
                      kernels::Linear base) const;
  // Per row of `x`, if the low-rank activations do not lie in its spare columns.
  Footprint footprint(const Pass& pass) const;
};

// A module, and its first output column in the fused GEMM.
using PlacedLinear = std::pair<LinearShape, int64_t>;

// Members keep the order of `modules`.
LoraGroup add_lora(AdapterSet& adapter, std::span<const PlacedLinear> modules);
LoraFactors add_expert_lora(AdapterSet& adapter, const LinearShape& shape, int64_t experts, bool transposed);

uint64_t dropout_key_of(const std::string& module);
float lora_scale(const AdapterSet& adapter, const std::string& module);
Initialiser lora_a_initialiser(const AdapterSet& adapter, int64_t rank);

}  // namespace upcast
