#include "src/peft/peft_tensors.h"

#include <fmt/ranges.h>

#include "src/adapter/decomposition.h"
#include "src/model/readout/score.h"
#include "src/peft/folding.h"
#include "src/peft/joining.h"
#include "src/support/error.h"

namespace upcast {
namespace {

at::Tensor in_file_layout(const Parameter& parameter) {
  const at::Tensor& value = parameter.whole;
  if (parameter.layout == FileLayout::expert_a) return value.flatten(0, 1);
  if (parameter.layout == FileLayout::expert_b) return value.permute({1, 2, 0}).flatten(1);
  return (parameter.layout == FileLayout::expert_transposed ? value.mT() : value).contiguous();
}

}  // namespace

NamedTensors to_peft_tensors(const Parameters& parameters) {
  NamedTensors tensors;
  const auto add = [&](const Parameter& parameter) {
    tensors[std::string(kPeftPrefix) + parameter.name] = in_file_layout(parameter);
  };
  std::ranges::for_each(parameters.all(), add);
  std::ranges::for_each(parameters.aliases(), add);
  return tensors;
}

StartingTensors::StartingTensors(const fs::path& folder, const PeftConfig& config)
    : folder_(folder), transposed_experts_(config.peft_version < std::array{0, 19, 1}) {
  NamedTensors stored = read_peft_tensors(folder);
  if (shifts_base(config.adapter)) split_shifts(stored);
  unfold_scales(folder, config, stored);
  for (const auto& [key, tensor] : stored) {
    const std::string name = key.starts_with(kPeftPrefix) ? key.substr(kPeftPrefix.size()) : key;
    if (!tensor.is_floating_point()) {
      throw InputError("the adapter in {} stores {} as {}, not as floating point", folder.string(), key,
                       dtype_name(tensor.scalar_type()));
    }
    if (!not_finite_ && !tensor.to(at::kFloat).isfinite().all().item<bool>()) not_finite_ = name;
    tensors_[name] = tensor;
  }
  if (!config.scores) return;
  const at::Tensor& weight = require(ScoreHead::kWeight, {});
  score_head_ = ScoreHead{unnamed_labels(weight.dim() == 2 ? weight.size(0) : 1)};
  try {
    if (config.record.contains("score")) score_head_ = score_from_json(config.record["score"]);
  } catch (const Json::exception& error) {
    throw InputError("the adapter in {} has a damaged record of its labels: {}", folder.string(),
                     error.what());
  }
}

const at::Tensor& StartingTensors::require(const std::string& name, at::IntArrayRef shape) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw InputError(
        "the adapter in {} lacks {}, which its config calls for on this model. "
        "Was it trained on another model?",
        folder_.string(), name);
  }
  if (!shape.empty() && found->second.sizes() != shape) {
    throw InputError(
        "the adapter in {} has {} of shape [{}], but this model needs [{}]. "
        "Was it trained on another model?",
        folder_.string(), name, fmt::join(found->second.sizes(), ", "), fmt::join(shape, ", "));
  }
  return found->second;
}

// The older layout takes all experts to be [in, out]. Of others it holds the factors of the transposed delta,
// so its A is our B transposed, and its B our A.
at::Tensor StartingTensors::expert_factor(const Parameter& parameter) const {
  const bool is_a = parameter.layout == FileLayout::expert_a;
  const bool swapped = transposed_experts_ && !parameter.of_transposed;
  const int64_t experts = parameter.shape[0];
  const int64_t rank = parameter.shape[is_a ? 1 : 2];
  const int64_t width = parameter.shape[is_a ? 2 : 1];
  const std::string module = parameter.name.substr(0, parameter.name.rfind(".lora_"));
  const at::Tensor factor =
      is_a != swapped
          ? require(module + ".lora_A.weight", {experts * rank, width}).view({experts, rank, width})
          : require(module + ".lora_B.weight", {width, rank * experts})
                .view({width, rank, experts})
                .permute({2, 0, 1});
  return swapped ? factor.mT() : factor;
}

at::Tensor StartingTensors::values(const Parameter& parameter, uint64_t seed) const {
  if (parameter.layout == FileLayout::expert_a || parameter.layout == FileLayout::expert_b) {
    return expert_factor(parameter).to(at::kFloat).contiguous();
  }
  if (parameter.layout == FileLayout::expert_transposed) {
    const std::vector<int64_t>& shape = parameter.shape;
    return require(parameter.name, {shape[0], shape[2], shape[1]}).mT().to(at::kFloat).contiguous();
  }
  if (parameter.may_be_absent && !tensors_.contains(parameter.name)) return starting_values(parameter, seed);

  const at::Tensor& stored = require(parameter.name, {});
  const bool is_leading_part = parameter.layout == FileLayout::growing && stored.dim() == 2 &&
                               stored.size(0) < parameter.shape[0] && stored.size(1) == parameter.shape[1];
  if (!is_leading_part) return require(parameter.name, parameter.shape).to(at::kFloat);
  at::Tensor values = starting_values(parameter, seed);
  values.narrow(0, 0, stored.size(0)).copy_(stored);
  return values;
}

NamedTensors StartingTensors::others(const Parameters& parameters) const {
  NamedTensors others = tensors_;
  for (const Parameter& parameter : parameters.all()) others.erase(parameter.name);
  for (const Parameter& alias : parameters.aliases()) others.erase(alias.name);
  return others;
}

}  // namespace upcast
