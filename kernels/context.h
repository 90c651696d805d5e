// State that outlives a call on one device: which fast paths are allowed, cached library plans, and scratch
// tensors. Not thread-safe.
#pragma once

#include <ATen/core/Tensor.h>

#include <bitset>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <typeindex>
#include <vector>

namespace upcast::kernels {

// Optional fast paths: library calls and tensor-core kernels, which the host simulator can only imitate. Each
// has a slower fallback that takes over if the start-up check finds it wrong, or if its library refuses it.
// Those of one operation are listed fastest first.
enum class Shortcut {
  cudnn_attention,
  flash_attention,
  efficient_attention,
  tensor_core_attention,
  tensor_core_recurrence,
  library_experts,
  tensor_core_experts,
  fp8_blocks,
  fp8_rows,
};

class Context {
 public:
  using Shortcuts = std::bitset<static_cast<size_t>(Shortcut::fp8_rows) + 1>;

  // Whether an operation may take the shortcut. A yes is recorded in `taken`, so test every other condition
  // before this one.
  bool takes(Shortcut shortcut);
  // Disables the shortcut for the rest of the run, and calls `on_refusal` the first time.
  void refuse(Shortcut shortcut, const std::string& why);
  std::function<void(const std::string& message)> on_refusal;

  // For the start-up check, which withholds shortcuts in turn to reach every fallback of an operation.
  Shortcuts withheld;
  Shortcuts taken;

  // The context's one T, made on first use: a cache of plans, for example.
  template <typename T>
  T& state() {
    std::shared_ptr<void>& slot = states_[typeid(T)];
    if (!slot) slot = std::make_shared<T>();
    return *static_cast<T*>(slot.get());
  }

  // A cache for tensors derived from weights, such as dequantised copies, which lasts for one visit to a
  // stage: until end_visit(). `make()` runs only on a miss. If the key holds a tensor's address, return that
  // tensor too, so that the allocator cannot reuse the address while the entry lives.
  using VisitKey = std::tuple<const void*, size_t, int>;
  template <typename Make>
  const std::vector<at::Tensor>& for_this_visit(const VisitKey& key, const Make& make) {
    const auto kept = visit_scratch_.find(key);
    return kept != visit_scratch_.end() ? kept->second : visit_scratch_.emplace(key, make()).first->second;
  }
  void forget(const VisitKey& key) { visit_scratch_.erase(key); }
  // Call it before any weight, frozen or trainable, changes in memory.
  void end_visit() { visit_scratch_.clear(); }

 private:
  Shortcuts refused_;
  std::map<std::type_index, std::shared_ptr<void>> states_;
  std::map<VisitKey, std::vector<at::Tensor>> visit_scratch_;
};

}  // namespace upcast::kernels
