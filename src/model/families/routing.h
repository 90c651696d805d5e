// Reading the settings of a mixture of experts.
#pragma once

#include "src/model/families/hf_config.h"
#include "src/model/layers/experts.h"

namespace upcast::families {

struct ExpertKeys {
  const char* width = "moe_intermediate_size";
  const char* count = "num_experts";  // transformers also takes num_local_experts
  const char* chosen = "num_experts_per_tok";
};

// Gated experts behind a softmax, under Qwen's names.
ExpertsSpec read_experts(const HfConfig& config, const std::string& module, const ExpertKeys& keys,
                         kernels::Activation activation);

struct GroupedRouting {
  int64_t groups = 1;
  int64_t kept_groups = 1;
  double scale = 1;
};

// Gives `experts` DeepSeek-V3's router: sigmoid scores, a bias for choosing, and groups of experts.
void read_grouped_routing(const HfConfig& config, const GroupedRouting& defaults, ExpertsSpec& experts);

}  // namespace upcast::families
