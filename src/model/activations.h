// What flows from stage to stage: activations in forward and, in the same fields, their gradients in
// backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace upcast {

// The encoder's last hidden state, in the activation dtype.
inline constexpr const char* kEncoderOutput = "encoder output";
// The stack's relative position bias, in fp32, as kernels::AttentionSpec takes it.
inline constexpr const char* kPositionBias = "position bias";

// Tensors that one module makes and later ones read, by name. In backward each reader adds to the gradient
// under that name, in fp32, and the maker takes the sum.
class SharedTensors {
 public:
  void put(const std::string& name, const at::Tensor& values, bool needs_gradient = true) {
    entries_[name] = {values, needs_gradient};
  }
  const at::Tensor& get(const std::string& name) const { return entries_.at(name).values; }
  bool needs_gradient(const std::string& name) const { return entries_.at(name).needs_gradient; }

  // The gradient so far, for a kernel to add to. Undefined until a reader has set it.
  at::Tensor& gradient(const std::string& name) { return entries_[name].values; }
  // May keep `share`, and write to it later.
  void add_gradient(const std::string& name, const at::Tensor& share) {
    at::Tensor& sum = gradient(name);
    sum = sum.defined() ? sum.add_(share) : share.to(at::kFloat);
  }
  at::Tensor take_gradient(const std::string& name) { return std::exchange(gradient(name), {}); }

 private:
  struct Entry {
    at::Tensor values;
    bool needs_gradient = true;
  };
  std::map<std::string, Entry> entries_;
};

// Any tensor may be undefined.
struct Activations {
  at::Tensor hidden;  // fp32 [tokens, width]: the residual stream
  // The output of the last sublayer, not yet added to `hidden`: the next norm's kernel does the addition. In
  // backward it is a copy of `hidden` in the activation dtype, which the previous norm's kernel has made.
  at::Tensor branch;
  SharedTensors shared;

  // Does the addition now.
  void add_branch() {
    if (branch.defined()) hidden = hidden.add(std::exchange(branch, {}));
  }
};

}  // namespace upcast
