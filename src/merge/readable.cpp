#include "src/merge/readable.h"

#include <fmt/format.h>

namespace upcast {
namespace {

using kernels::Encoding;

bool is_t5_output(const WeightRequest& request) {
  return request.name.ends_with(".DenseReluDense.wo.weight");
}

// Empty if there is none.
std::string obstacle(const WeightRequest& request, const WeightFormat& format) {
  if (is_t5_output(request)) return "transformers never quantises T5's wo";
  const bool expert = request.name.find(".experts.") != std::string::npos;
  const std::vector<int64_t> shape = request.part_shape();
  if (format.encoding == Encoding::nf4) {
    if (expert) return "transformers has no NF4 experts";
    if (shape[request.transposed ? 0 : 1] % format.block_cols == 0) return "";
    return fmt::format("on a CPU, bitsandbytes misreads rows that are not whole blocks of {}",
                       format.block_cols);
  }
  if (request.transposed) return "on a GPU, transformers ignores the scales of GPT-2's Conv1D layers";
  if (request.expert >= 0) return "on a CPU, transformers ignores the scales of fused experts";
  // It takes a block to be the shape divided by that of the scales, which is right for a lone short one too.
  // But it joins an expert's gate and up, and expects the scales of the two together.
  const auto fits = [&](int64_t side, int64_t block) {
    return side % block == 0 || (side < block && !expert);
  };
  if (fits(shape[0], format.block_rows) && fits(shape[1], format.block_cols)) return "";
  return fmt::format("transformers misreads matrices that are not whole blocks of {} x {}", format.block_rows,
                     format.block_cols);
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
    if (found != of_group.end()) misread.emplace(weight.stored->data.name, found->second);
  }
  return misread;
}

bool has_no_reader(const Weight& weight) {
  return weight.stored->format.encoding == Encoding::nf4 &&
         (weight.request.expert >= 0 || is_t5_output(weight.request));
}

}  // namespace upcast
