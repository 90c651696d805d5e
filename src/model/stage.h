// A model is a list of stages. Each computes while one unit of frozen weights is gathered.
#pragma once

#include <memory>
#include <string>

#include "src/adapter/adapter_set.h"
#include "src/base/layout.h"
#include "src/model/activations.h"
#include "src/model/expert_group.h"
#include "src/model/micro_batch.h"
#include "src/model/probe.h"
#include "src/pass/pass.h"

namespace upcast {

class Continuation;

// A frozen weight, and the trainable copies that some adapter sets use in its place. With neither, the module
// has no such weight.
struct ModuleWeight {
  WeightId id;
  PerSet<const Parameter*> copies;

  explicit operator bool() const { return static_cast<bool>(id); }
};

struct StagePass : Pass {
  const AdapterSet* adapter = nullptr;  // one of the model's; one that is empty gives the base model
  const UnitView* weights = nullptr;
  const MicroBatch* batch = nullptr;
  const Tokens* tokens = nullptr;  // the encoder's or the decoder's
  Probe* probe = nullptr;
  at::Tensor counters;  // fp32: those of LayerFacts, end to end. Undefined when nothing is counted
  const Continuation* continuation = nullptr;  // in generation: the caches of the batch's sequences
  // Null if this rank has all the experts. Otherwise a stage with experts must run in a fiber of its own. It
  // pauses while its tokens travel, and once a pass calls `meanwhile`, if that is set.
  const ExpertGroup* experts = nullptr;
  const std::function<void()>* meanwhile = nullptr;

  // What this pass's adapter set has attached to a module.
  template <class T>
  const T& own(const PerSet<T>& attached) const {
    return attached[*adapter];
  }
  const Parameter* trained(const ModuleWeight& weight) const { return own(weight.copies); }  // or null
  dist::Range own_experts(int64_t count) const {
    return (experts ? experts->share : dist::Share()).of(count);
  }
  kernels::Matrix matrix(const ModuleWeight& weight) const;
  at::Tensor vector(const ModuleWeight& weight) const;  // in its own dtype; undefined if there is none

  StagePass with_rows(const Rows& other) const;
  StagePass with_compute(kernels::Compute other) const;
  // fp8 is for frozen projections only: heads and trainable copies compute in bf16.
  StagePass without_fp8() const;
  // For a value that is computed again: nothing is recorded, and nothing is probed.
  StagePass untaped() const;

  // Without a probe these do nothing.
  void probe_forward(const std::string& name, const char* operation, const at::Tensor& result) const;
  void probe_backward(const std::string& name, const char* operation, const at::Tensor& result) const;
  void probe_weight(const std::string& name, const ModuleWeight& weight) const;
};

class Stage {
 public:
  virtual ~Stage() = default;
  // Leaves its input's tensors as they are, because recomputation runs it again on them.
  virtual Activations forward(const StagePass& pass, Activations input) const = 0;
  virtual Activations backward(const StagePass& pass, Activations gradient) const = 0;
  // It reads no tensor of `pass`. The ends of a stack state none: the memory plan has an allowance for
  // them, since they keep a row or two of the residual stream per token.
  virtual Footprint footprint(const StagePass& /*pass*/) const { return {}; }
};

// A stage, and what the driver needs to know about it.
struct PlacedStage {
  struct Training {
    bool trains = false;
    // Once the stage's backward has run, the set's gradients from this offset on are complete.
    int64_t first_parameter = 0;
  };

  std::unique_ptr<Stage> stage;
  std::string name;
  int unit = 0;
  bool in_encoder = false;
  bool is_block = false;  // only blocks are recomputed
  bool backward_reads_weights = true;
  PerSet<Training> training;
  std::vector<const ExpertHost*> experts;  // its layers of experts, in the order of forward

  // In place of the stage's forward and backward, as ExpertHost says.
  void serve_forward(const StagePass& pass) const;
  void serve_backward(const StagePass& pass) const;
};

}  // namespace upcast
