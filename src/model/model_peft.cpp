// Where a Model's adapter and PEFT's idea of the same adapter differ.
#include <algorithm>
#include <set>

#include "src/adapter/folding.h"
#include "src/config/settings.h"
#include "src/model/adapter_defaults.h"
#include "src/model/base_loading.h"
#include "src/model/model.h"
#include "src/support/error.h"

namespace upcast {
namespace {

// PEFT reads all-linear in its own way on expert models, so it is spelt out, by last names if those suffice.
void spell_out_targets(AdapterConfig& config, const std::vector<std::string>& modules, bool full_names) {
  std::set<std::string> names;
  for (const std::string& module : modules) names.insert(full_names ? module : leaf_name(module));
  config.target_modules = {.names = {names.begin(), names.end()}};
  // PEFT refuses an adapter that only saves modules, unless its targets are this placeholder.
  if (names.empty() && config.target_parameters.empty()) config.target_modules.regex = "dummy-target-modules";
  config.layers_to_transform.clear();
  config.layers_pattern.clear();
}

// PEFT pastes layers_pattern into an expression as it is, and takes the first group for the layer's number.
bool may_mislead_peft(const std::string& layers_pattern) {
  return layers_pattern.find_first_of("(|") != std::string::npos;
}

// In an expert model PEFT's LoRA takes these names to mean the experts, whatever comes before them.
bool taken_for_experts(const AdapterConfig& config, const std::string& module) {
  return config.type == AdapterType::lora && module.find(".mlp.") != std::string::npos;
}

// So a router or a dense layer can be reached only as a parameter, which has the same keys.
void retarget_as_parameters(AdapterConfig& config, const Targets& targets,
                            std::vector<std::string>& modules) {
  std::erase_if(modules, [&](const std::string& module) {
    if (!taken_for_experts(config, module)) return false;
    const std::string parameter = module + ".weight";
    config.target_parameters.push_back(parameter);
    if (targets.rank(module) != targets.rank(parameter)) {
      config.rank_pattern.emplace(config.rank_pattern.begin(), parameter, targets.rank(module));
    }
    if (targets.alpha(module) != targets.alpha(parameter)) {
      config.alpha_pattern.emplace(config.alpha_pattern.begin(), parameter, targets.alpha(module));
    }
    config.lora_dropout = 0;  // PEFT refuses it beside target_parameters
    return true;
  });
}

// Whether a copy of a token table has the stored rows wherever the adapter has none in their place. It may
// have been resized: its further rows are among the adapter's, and the rows that it lacks are not used.
bool copies_table(const BaseLayout& on_disk, const Table& table, const at::Tensor& copy) {
  if (copy.dim() != 2 || copy.size(1) != table.source.shape[1]) return false;
  return std::ranges::all_of(changed_rows(on_disk, table.source, copy), [&](int64_t id) {
    return table.rows && std::ranges::count(table.rows->ids(), id) > 0;
  });
}

// The name that the tensor under `key` has in the base.
std::string without_wrappers(std::string key) {
  for (const std::string_view wrapper : {".token_adapter", ".base_layer", ".original_module"}) {
    if (const size_t at = key.find(wrapper); at != std::string::npos) key.erase(at, wrapper.size());
  }
  return key;
}

}  // namespace

void Model::check_exportable() const {
  const AdapterConfig& config = adapter_.config;
  if (expert_layers() == 0 || !(config.use_dora || config.lora_bias)) return;
  for (const std::string& module : adapter_.targets.adapted_modules()) {
    if (!taken_for_experts(config, module)) continue;
    throw InputError(
        "PEFT cannot load adapter.{} on {}, a router or dense layer of an expert model. Leave such layers "
        "out of adapter.target_modules, or use plain LoRA",
        config.use_dora ? "use_dora" : "lora_bias", module);
  }
}

PeftExport Model::peft_export() const {
  PeftExport contents{.adapter = adapter_.config,
                      .encoder_decoder = spec_.encoder.has_value(),
                      .fan_in_fan_out = spec_.transposed_projections,
                      .tensors = to_peft_tensors(adapter_.parameters)};
  AdapterConfig& config = contents.adapter;
  const std::string prefix(kPeftPrefix);
  for (const auto& [key, request] : builder_.saved_buffers)
    contents.tensors[prefix + key] = layout_.read(request);

  std::vector<std::string> modules = adapter_.targets.adapted_modules();
  const NamedTensors whole = tables_.whole_tables();
  config.trainable_token_indices = whole.empty() ? tables_.token_indices() : TokenIndices();
  // Whole tables need no tying in PEFT, but training on from them must not untie a model that is served only
  // tied.
  if (!whole.empty())
    config.ensure_weight_tying &=
        served_only_tied(spec_) && tables_.stay_tied() && !Targets(config).saves("model");
  for (const auto& entry : whole) {
    const std::string& module = entry.first;
    std::erase(modules, module);
    std::erase(config.target_parameters, module + ".weight");
    std::erase_if(contents.tensors, [&](const auto& tensor) {
      return tensor.first.starts_with(prefix + module + ".") ||
             tensor.first.ends_with(".trainable_tokens_delta");
    });
    contents.tensors[prefix + module + ".weight"] = entry.second;
    if (!Targets(config).saves(module)) config.modules_to_save.push_back(module);
  }

  Json trained = adapter_settings(config);
  if (expert_layers() > 0) retarget_as_parameters(config, adapter_.targets, modules);
  if (config.target_modules.all_linear || !whole.empty() || expert_layers() > 0 ||
      std::ranges::any_of(config.layers_pattern, may_mislead_peft)) {
    spell_out_targets(config, modules, /*full_names=*/!config.target_modules.all_linear);
  }
  // An expert model's targets are respelt for PEFT alone, and select the same tensors.
  if (expert_layers() == 0 || !whole.empty()) trained = adapter_settings(config);
  fold_scales(adapter_, contents);
  if (const Json written = adapter_settings(config); written != trained || !contents.folding.is_null()) {
    contents.folding.update({{"trained", trained}, {"written", written}});
    contents.folding.emplace("tensors", Json::array());
  }
  contents.storage = layout_.storage();
  contents.loading = base_loading(spec_, layout_, config, tables_);
  return contents;
}

void Model::check_unused(const StartingTensors& tensors) const {
  const BaseLayout on_disk(layout_.source(), Storage::automatic);
  for (const auto& [key, stored] : tensors.others(adapter_.parameters)) {
    // With bias: all, PEFT saves a saved module's bias a second time, under a key that it never reads.
    if (key.find(".modules_to_save.") != std::string::npos) continue;
    WeightRequest request{.name = without_wrappers(key), .shape = stored.sizes().vec()};
    if (const auto buffer = builder_.saved_buffers.find(key); buffer != builder_.saved_buffers.end())
      request = buffer->second;
    const auto differs = [&, &name = key] {
      return InputError(
          "the adapter in {} holds {}, a frozen weight that differs from this model's. Save the model that "
          "it was trained on, and use that as model.path",
          tensors.folder().string(), name);
    };
    const auto table = std::ranges::find_if(tables_.all(), [&](const Table& candidate) {
      const std::string module = request.name.substr(0, request.name.rfind('.'));
      return module == candidate.module || module == spec_.table;
    });
    if (table != tables_.all().end() && request.name.ends_with(".weight")) {
      // Nothing reads the original of a saved table, except a table that is tied to it.
      for (const Table& reader : tables_.all()) {
        if (reader.source.name == table->source.name && !reader.saved &&
            !copies_table(on_disk, reader, stored))
          throw differs();
      }
      continue;
    }
    // After a resize, a tied head repeats the embedding's trained rows.
    if (table != tables_.all().end() && table->rows && key.ends_with(".trainable_tokens_delta")) {
      const auto first = tensors.all().find(table->rows->values().name);
      if (first != tensors.all().end() && first->second.equal(stored)) continue;
    }
    if (!layout_.source().contains(request.name)) {
      throw InputError(
          "the adapter in {} holds {}, which fits nothing that its config selects in this model. Was "
          "it trained on another model?",
          tensors.folder().string(), key);
    }
    if (stored.sizes() != layout_.source().shape(request.name) ||
        !same_to_16_bits(stored, on_disk.read(request)).all().item<bool>()) {
      throw differs();
    }
  }
}

}  // namespace upcast
