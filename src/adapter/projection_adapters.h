// What one adapter set adds to linear modules that are computed as one GEMM, such as Q, K and V. A module is
// identified by the column where its output starts.
#pragma once

#include <map>

#include "src/adapter/linear_adapter.h"
#include "src/adapter/lora.h"

namespace upcast {

struct ProjectionAdapters {
  LoraGroup lora;                                            // plain LoRA, which joins the frozen GEMM
  std::map<int64_t, std::shared_ptr<LinearAdapter>> others;  // any other type

  bool empty() const { return lora.members.empty() && others.empty(); }
  const LinearAdapter* other_at(int64_t column) const;
  // A function that takes the module's frozen weight and returns the delta that a merge adds to it, both fp32
  // [out, in]. Empty if the module has no adapter.
  std::function<at::Tensor(const at::Tensor& base)> delta(int64_t column) const;
};

// Adds the set's type of adapter to those of `modules` that are adapted.
ProjectionAdapters add_adapters(AdapterSet& set, std::span<const LinearShape> modules);

}  // namespace upcast
