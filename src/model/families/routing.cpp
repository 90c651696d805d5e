#include "src/model/families/routing.h"

#include <fmt/format.h>

namespace upcast::families {

ExpertsSpec read_experts(const HfConfig& config, const std::string& module, const ExpertKeys& keys,
                         kernels::Activation activation) {
  constexpr int64_t kMostExperts = 1 << 14;
  const char* count_key = config.has("num_local_experts") ? "num_local_experts" : keys.count;
  ExpertsSpec experts{.module = module,
                      .file_module = module,
                      .count = config.size(count_key),
                      .width = config.size(keys.width),
                      .activation = activation,
                      .router = {.chosen = config.size(keys.chosen)}};
  if (experts.count > kMostExperts) config.refuse(count_key, fmt::format("the limit is {}", kMostExperts));
  if (experts.router.chosen > experts.count) config.refuse(keys.chosen, "there are fewer experts");
  return experts;
}

void read_grouped_routing(const HfConfig& config, const GroupedRouting& defaults, ExpertsSpec& experts) {
  config.require("scoring_func", "sigmoid");
  config.require("topk_method", "noaux_tc");
  RouterSpec& router = experts.router;
  router.sigmoid = true;
  router.renormalise = config.flag("norm_topk_prob", !config.json().contains("norm_topk_prob"));
  router.choice_bias = "gate.e_score_correction_bias";
  router.groups = config.size("n_group", defaults.groups);
  router.kept_groups = config.size("topk_group", defaults.kept_groups);
  router.scale = static_cast<float>(config.number("routed_scaling_factor", defaults.scale));
  if (router.groups > kernels::kMostRoutingGroups)
    config.refuse("n_group", fmt::format("the limit is {}", kernels::kMostRoutingGroups));
  if (experts.count % router.groups != 0 || experts.count < 2 * router.groups)
    config.refuse("n_group", "it must divide the experts into groups of two or more");
  if (router.kept_groups > router.groups ||
      router.kept_groups * experts.count / router.groups < router.chosen)
    config.refuse("topk_group",
                  "it must be at most n_group, and leave num_experts_per_tok experts to choose");
}

}  // namespace upcast::families
