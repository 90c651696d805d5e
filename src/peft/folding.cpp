#include "src/peft/folding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "src/adapter/decomposition.h"
#include "src/peft/peft_tensors.h"
#include "src/support/error.h"

namespace upcast {
namespace {

struct Fold {
  int64_t axis = 0;
  int64_t length = 0;  // along it, before any padding
  double ratio = 1;
};

// Through fp64, so that each rounds once, and alike on every machine.
at::Tensor folded(const at::Tensor& values, double ratio) {
  return values.to(at::kDouble).mul(ratio).to(at::kFloat);
}

at::Tensor unfolded(const at::Tensor& values, double ratio) {
  return values.to(at::kDouble).div(ratio).to(at::kFloat).contiguous();
}

double scale_of(const AdapterSet& adapter, const LoraModule& lora) {
  const auto rank = static_cast<double>(adapter.targets.rank(lora.target));
  return adapter.targets.alpha(lora.target) / (adapter.config.use_rslora ? std::sqrt(rank) : rank);
}

// `rank` is 0 for a tensor that is not to be padded.
void fold_tensor(PeftExport& contents, const std::string& name, int64_t axis, int64_t rank, double ratio) {
  const std::string key = std::string(kPeftPrefix) + name;
  const auto found = contents.tensors.find(key);
  if (found == contents.tensors.end()) return;
  at::Tensor& tensor = found->second;
  const int64_t length = tensor.size(axis);
  if (ratio == 1 && rank <= length) return;
  contents.folding["tensors"].push_back({key, axis, length, ratio});

  tensor = tensor.cpu();
  if (ratio != 1) {
    // Two adjacent fp32 values may round to the same product. Save the round trip's error in ULPs, so that
    // unfolding restores the exact bits.
    const at::Tensor trained = tensor.to(at::kFloat).contiguous();
    tensor = folded(trained, ratio);
    const at::Tensor remainder = trained.view(at::kInt) - unfolded(tensor, ratio).view(at::kInt);
    if (remainder.any().item<bool>()) contents.remainders[key] = remainder.clamp(-127, 127).to(at::kChar);
  }
  if (rank <= length) return;
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape[axis] = rank;
  const at::Tensor padded = at::zeros(shape, tensor.options());
  padded.narrow(axis, 0, length).copy_(tensor);
  tensor = padded;
}

}  // namespace

void fold_scales(const AdapterSet& adapter, PeftExport& contents) {
  AdapterConfig& config = contents.adapter;
  // vLLM and llama.cpp do not load DoRA or the other types at all, so those need no folding.
  if (!adapter.plain_lora()) return;
  std::vector<LoraModule> loras = adapter.loras;
  std::erase_if(loras, [&](const LoraModule& lora) {
    return !contents.tensors.contains(std::string(kPeftPrefix) + lora.b->name);
  });
  const auto rank_of = [&](const LoraModule& lora) { return adapter.targets.rank(lora.target); };
  const auto all_have = [&](double scale) {
    return std::ranges::all_of(loras,
                               [&](const LoraModule& lora) { return scale_of(adapter, lora) == scale; });
  };
  double scale = config.lora_alpha / static_cast<double>(config.r);
  if (all_have(scale) &&
      std::ranges::all_of(loras, [&](const auto& lora) { return rank_of(lora) == config.r; }))
    return;
  if (all_have(scale_of(adapter, loras.front()))) scale = scale_of(adapter, loras.front());

  config.r = rank_of(std::ranges::max(loras, {}, rank_of));
  config.lora_alpha = scale * static_cast<double>(config.r);
  config.use_rslora = false;
  config.rank_pattern.clear();
  config.alpha_pattern.clear();
  for (const LoraModule& lora : loras) {
    // Experts are most of such an adapter, and padding could multiply its size. They keep their rank, with
    // the alpha that gives the common scale.
    const bool of_experts = lora.b->layout == FileLayout::expert_b;
    if (of_experts && rank_of(lora) != config.r) {
      config.rank_pattern.emplace_back(lora.target, rank_of(lora));
      config.alpha_pattern.emplace_back(lora.target, scale * static_cast<double>(rank_of(lora)));
    }
    const auto fold = [&](const Parameter& parameter, int64_t axis, int64_t rank, double ratio) {
      fold_tensor(contents, parameter.name, axis, rank, ratio);
      fold_tensor(contents, parameter.name + kShiftEnding, axis, rank, ratio);
      for (const ParameterAlias& alias : adapter.parameters.aliases()) {
        if (alias.of == &parameter)
          fold_tensor(contents, alias.name, alias.transposed ? 1 - axis : axis, rank, ratio);
      }
    };
    const double ratio = scale_of(adapter, lora) / scale;
    fold(*lora.a, 0, of_experts ? 0 : config.r, 1);
    fold(*lora.b, 1, of_experts ? 0 : config.r, ratio);
    if (lora.bias) fold(*lora.bias, 0, 0, ratio);
  }
}

void unfold_scales(const fs::path& folder, const PeftConfig& config, NamedTensors& tensors) {
  if (config.folding.is_null()) return;
  const NamedTensors remainders = read_fold_remainders(folder);
  for (const Json& entry : config.folding.at("tensors")) {
    const auto misfit = [&] {
      return InputError(
          "the weights in {} were changed, and no longer fit the note {} in their metadata. Load the adapter "
          "in PEFT and call save_pretrained, which drops the note",
          folder.string(), brief(entry));
    };
    if (!entry.is_array() || entry.size() != 4 || !entry[0].is_string() || !entry[1].is_number_unsigned() ||
        !entry[2].is_number_unsigned() || !entry[3].is_number()) {
      throw misfit();
    }
    const auto found = tensors.find(entry[0].get<std::string>());
    if (found == tensors.end()) continue;  // which is reported if the config calls for it
    const Fold fold{entry[1].get<int64_t>(), entry[2].get<int64_t>(), entry[3].get<double>()};
    const at::Tensor stored = found->second.to(at::kFloat);
    if (fold.axis < 0 || fold.axis >= stored.dim() || fold.length < 0 ||
        fold.length > stored.size(fold.axis) || !(fold.ratio > 0) ||
        stored.slice(fold.axis, fold.length).any().item<bool>()) {
      throw misfit();
    }
    const at::Tensor product = stored.narrow(fold.axis, 0, fold.length);
    found->second = unfolded(product, fold.ratio);
    const auto remainder = remainders.find(found->first);
    if (remainder == remainders.end() || remainder->second.sizes() != product.sizes()) continue;
    // Apply a remainder only where the result folds back to the stored value, so a stale
    // remainders file is harmless.
    const at::Tensor trained =
        (found->second.view(at::kInt) + remainder->second.to(at::kInt)).view(at::kFloat);
    found->second = at::where(folded(trained, fold.ratio) == product, trained, found->second);
  }
}

}  // namespace upcast
