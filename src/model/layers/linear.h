// Linear modules that read the same input, such as Q, K and V, as one GEMM with their adapters.
#pragma once

#include <string>
#include <vector>

#include "src/adapter/projection_adapters.h"
#include "src/model/builder.h"

namespace upcast {

class Linear {
 public:
  // One module's weights, already declared.
  struct Part {
    std::string module;
    int64_t out = 0;
    bool transposed = false;  // its weight is [in, out]
    ModuleWeight weight;
    ModuleWeight bias;
    int64_t column = 0;  // where its output starts; set by the constructor
  };

  // These two declare the modules' weights, adapters and edits. `widths` has each module's output size.
  static Linear projections(Builder& builder, const std::vector<std::string>& modules, int64_t in,
                            const std::vector<int64_t>& widths, bool bias);
  // A module that is never quantised, such as a router. `all-linear` selects only a torch.nn.Linear.
  static Linear unquantised(Builder& builder, const std::string& module, const WeightRequest& weight,
                            bool bias, bool in_all_linear);
  // A projection that `all-linear` leaves out, and on which any other adapter is refused.
  static Linear without_adapters(Builder& builder, const std::string& module, int64_t in, int64_t out,
                                 bool bias);
  // For a caller that has declared everything itself.
  Linear(std::vector<Part> parts, PerSet<ProjectionAdapters> adapters);

  // The modules' outputs, side by side.
  at::Tensor forward(const StagePass& pass, const at::Tensor& x) const;
  // Returns the gradient of `x`, which may be left undefined unless needs_input().
  at::Tensor backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& dy) const;
  bool needs_input(const StagePass& pass) const;
  at::Tensor kept(const StagePass& pass, const at::Tensor& x) const {
    return needs_input(pass) ? x : at::Tensor();
  }
  // How many spare columns it can use beside its input, and beside `dy`.
  int64_t spare(const StagePass& pass) const {
    return pass.own(adapters_).lora.members.empty() ? 0 : pass.dense_spare();
  }
  // Excludes `x`. If `has_spare`, LoRA's activations lie in its spare columns, and are excluded too.
  Footprint footprint(const StagePass& pass, bool has_spare = true) const;
  // Includes kept(x), for an `x` of `width` columns and spare() more.
  Footprint footprint_with_input(const StagePass& pass, int64_t width) const;

  // What merging the set adds to a part's weight, in the weight's own orientation. Empty unless it is
  // adapted.
  std::function<at::Tensor(const at::Tensor& base)> delta(const AdapterSet& set, size_t part) const;

 private:
  static Linear declare(Builder& builder, const std::vector<std::string>& modules,
                        const std::vector<WeightRequest>& weights, bool bias, bool in_all_linear);
  void add_edits(AdapterSet& set) const;

  kernels::Matrix matrix(const StagePass& pass, const Part& part) const;
  // These parts' own product, without adapters. Its `parts` point into `weights`.
  kernels::Linear base_of(const StagePass& pass, std::span<const Part> parts,
                          std::vector<kernels::Matrix>& weights) const;
  at::Tensor base_product(const StagePass& pass, const at::Tensor& x, const Part& part,
                          kernels::Direction direction) const;
  // The parts' biases side by side, in the activation dtype. Undefined if they have none.
  at::Tensor bias(const StagePass& pass) const;
  // The parts' outputs, each through its own adapter.
  at::Tensor unfused_outputs(const StagePass& pass, const at::Tensor& x) const;

  std::string name_;
  std::vector<Part> parts_;
  PerSet<ProjectionAdapters> adapters_;
};

// Asks the set's target_modules and target_parameters about a module.
LinearShape select_linear(AdapterSet& set, const BaseLayout& layout, const std::string& module,
                          const WeightRequest& weight, bool in_all_linear);

}  // namespace upcast
