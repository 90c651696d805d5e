#include "src/model/spec.h"

#include "src/model/layers/branch.h"

namespace upcast {

std::unique_ptr<Branch> BranchSpec::build(Builder& builder) const {
  return build_(builder, spec_);
}

std::vector<const StackSpec*> ModelSpec::stacks() const {
  if (encoder) return {&*encoder, &decoder};
  return {&decoder};
}

std::vector<const BranchSpec*> ModelSpec::branches() const {
  std::vector<const BranchSpec*> all;
  for (const StackSpec* stack : stacks()) {
    for (const BlockSpec& block : stack->blocks) {
      for (const SublayerSpec& sublayer : block.sublayers) {
        for (const BranchSpec& branch : sublayer.branches) all.push_back(&branch);
      }
    }
  }
  return all;
}

}  // namespace upcast
