#include "src/merge/readable.h"

#include "src/base/projection_facts.h"

namespace upcast {
namespace {

// Empty if there is none.
std::string obstacle(const WeightRequest& request, const WeightFormat& format) {
  const ProjectionFacts layer = projection_facts(request);
  if (layer.t5_output) return "transformers never quantises T5's wo";
  return format.scaled_codec().obstacle(format, layer);
}

// vLLM joins Q, K and V into one matrix, so they must have one format. Other weights stand alone.
std::string group_of(const std::string& name) {
  for (const std::string_view leaf : {".q_proj.weight", ".k_proj.weight", ".v_proj.weight"}) {
    if (name.ends_with(leaf)) return name.substr(0, name.size() - leaf.size());
  }
  return name;
}

}  // namespace

std::map<std::string, std::string> misread_projections(const BaseLayout& layout, const WeightFormat& format) {
  std::map<std::string, std::string> of_group;
  for (const Weight& weight : layout.weights()) {
    if (weight.request.role != WeightRole::projection) continue;
    std::string reason = obstacle(weight.request, format);
    if (!reason.empty()) of_group.emplace(group_of(weight.request.name), std::move(reason));
  }
  std::map<std::string, std::string> misread;
  for (const Weight& weight : layout.weights()) {
    const auto found = of_group.find(group_of(weight.request.name));
    if (found != of_group.end()) misread.emplace(weight.stored->name, found->second);
  }
  return misread;
}

bool has_no_reader(const Weight& weight) {
  const WeightFormat& format = weight.stored->format;
  return format.has_scales() && !format.scaled_codec().has_other_reader(projection_facts(weight.request));
}

}  // namespace upcast
