#include "src/peft/export.h"

#include <algorithm>
#include <set>

#include "src/adapter/decomposition.h"
#include "src/config/settings.h"
#include "src/model/layers/experts.h"
#include "src/model/readout/score.h"
#include "src/peft/base_loading.h"
#include "src/peft/folding.h"
#include "src/peft/joining.h"
#include "src/support/error.h"

namespace upcast {
namespace {

// Replaces the targets with an explicit list of `modules`, by their full or last names. That also avoids
// all-linear, which PEFT expands differently on mixture-of-experts models.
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

// A router that is no torch.nn.Linear, which PEFT reaches only through target_parameters.
bool is_bare_router(const ModelSpec& spec, const std::string& module) {
  return std::ranges::any_of(spec.layers<ExpertsSpec>(), [&](const ExpertsSpec* layer) {
    return !layer->router.is_linear && module == layer->module + "." + layer->router.module;
  });
}

// In many mixture-of-experts models, PEFT's LoRA takes the name of an MLP's module in target_modules to mean
// the experts. From 0.22 on it takes a full name at its word.
bool may_be_taken_for_experts(const ModelSpec& spec, const AdapterConfig& config, const std::string& module) {
  const auto experts = spec.layers<ExpertsSpec>();
  return config.type == AdapterType::lora && !spec.multimodal && !experts.empty() &&
         experts.front()->module.ends_with(".mlp") && module.find(".mlp.") != std::string::npos &&
         module.ends_with("_proj");
}

// Moves routers to target_parameters, and with plain LoRA also the MLPs that an older PEFT would misread. The
// tensors' keys stay the same.
void retarget_as_parameters(const ModelSpec& spec, AdapterConfig& config, const Targets& targets,
                            std::vector<std::string>& modules) {
  if (config.type != AdapterType::lora || config.use_dora || config.lora_bias) return;
  std::erase_if(modules, [&](const std::string& module) {
    if (!is_bare_router(spec, module) && !may_be_taken_for_experts(spec, config, module)) return false;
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

// Gives full names to the entries of modules_to_save that PEFT would read otherwise: those that end a word,
// and those that may also fit a module for images or sound.
void spell_out_saved(const ModelSpec& spec, AdapterConfig& config, const Targets& targets) {
  std::vector<std::string> names;
  for (const std::string& pattern : config.modules_to_save) {
    const std::set<std::string> modules = targets.saved_by(pattern);
    const bool misleads = std::ranges::any_of(modules, [&](const std::string& module) {
      return !matches_suffix(module, pattern) ||
             (spec.multimodal && module != spec.table && module != spec.head);
    });
    if (misleads) {
      names.insert(names.end(), modules.begin(), modules.end());
    } else {
      names.push_back(pattern);
    }
  }
  config.modules_to_save = names;
}

// PEFT's all-linear, and short names, also give LoRA to a multimodal model's other modules. Training on text
// leaves their B at zero.
bool is_idle_lora(const ModelSpec& spec, const StartingTensors& tensors, const std::string& key) {
  if (std::ranges::none_of(spec.other_modules,
                           [&](const std::string& module) { return key.starts_with(module + "."); }))
    return false;
  const size_t factor = key.find(".lora_");
  const auto b = tensors.all().find(key.substr(0, factor) + ".lora_B.weight");
  if (b != tensors.all().end() && !b->second.any().item<bool>()) return true;
  if (factor == std::string::npos) return false;
  throw InputError(
      "the adapter in {} has trained {}, a module for images or sound. Upcast trains on text alone, and "
      "would "
      "lose that part. Merge the adapter with PEFT, and use the result as model.path",
      tensors.folder().string(), key.substr(0, factor));
}

bool peft_can_hold_rows(const Model& model, const AdapterSet& set) {
  const TokenTables& tables = model.tables(set);
  const auto any = [&](auto test) { return std::ranges::any_of(tables.all(), test); };
  if (!any([](const Table& table) { return table.rows.has_value(); })) return true;
  if (set.config.type != AdapterType::lora) return false;
  if (any([&](const Table& table) { return table.saved || tables.adapted(table); })) return false;
  return !model.spec().encoder ||
         !any([&](const Table& table) { return table.trained_rows() != tables.head().trained_rows(); });
}

// PEFT supports trainable token rows only with LoRA and on tables with no other adapter, and always ties
// T5's. It ties trainable copies only if modules_to_save names the tables directly. If PEFT cannot
// represent what was trained, this returns the full trained tables, by module, to export as
// modules_to_save. Otherwise it returns nothing.
NamedTensors whole_tables(const Model& model, const AdapterSet& set) {
  const TokenTables& tables = model.tables(set);
  NamedTensors whole;
  if (peft_can_hold_rows(model, set) && tables.peft_ties_copies()) return whole;
  for (const Table& table : tables.all()) {
    if (table.saved) {
      whole[table.module] = table.saved->value;
    } else if (tables.changes(table)) {
      const at::Tensor base = model.layout().read(table.source).to(set.parameters.values().device());
      whole[table.module] = tables.delta(table, base, 0).add_(base);
    }
  }
  return whole;
}

TokenIndices token_indices(const ModelSpec& spec, const TokenTables& tables) {
  const Table& first = tables.all().front();
  const Table& head = tables.head();
  if (first.rows && (!head.rows || head.trained_rows() == first.trained_rows()))
    return {.input_embedding = first.rows->ids()};
  TokenIndices indices;
  if (first.rows) indices.by_module.emplace_back(leaf_name(spec.table), first.rows->ids());
  if (head.rows) indices.by_module.emplace_back(spec.head, head.rows->ids());
  return indices;
}

// Whether an adapter's copy of a token table equals the base's table in every row that the adapter does not
// train. The copy may have been resized: any extra rows must be trainable rows, and missing rows are ignored.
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

void check_exportable(const Model& model, const AdapterSet& set) {
  const AdapterConfig& config = set.config;
  if (!config.use_dora && !config.lora_bias) return;
  for (const std::string& module : set.targets.adapted_modules()) {
    if (!is_bare_router(model.spec(), module)) continue;
    throw InputError(
        "PEFT cannot load adapter.{} on {}, which is a router. Leave routers "
        "out of adapter.target_modules, or use plain LoRA",
        config.use_dora ? "use_dora" : "lora_bias", module);
  }
}

PeftExport peft_export(const Model& model, const AdapterSet& set) {
  const ModelSpec& spec = model.spec();
  const BaseLayout& layout = model.layout();
  const TokenTables& tables = model.tables(set);
  const bool has_experts = !spec.layers<ExpertsSpec>().empty();
  PeftExport contents{.adapter = set.config,
                      .encoder_decoder = spec.encoder.has_value(),
                      .scores = spec.score.has_value(),
                      .fan_in_fan_out = spec.transposed_projections,
                      .tensors = to_peft_tensors(set.parameters)};
  AdapterConfig& config = contents.adapter;
  const std::string prefix(kPeftPrefix);
  for (const auto& [key, request] : set.saved_buffers) contents.tensors[prefix + key] = layout.read(request);

  std::vector<std::string> modules = set.targets.adapted_modules();
  const NamedTensors whole = whole_tables(model, set);
  config.trainable_token_indices = whole.empty() ? token_indices(spec, tables) : TokenIndices();
  // PEFT loads full tables correctly without ensure_weight_tying. Keep the setting only for a model that
  // servers load only tied, so that further training from this adapter does not untie it.
  if (!whole.empty())
    config.ensure_weight_tying &=
        spec.served_only_tied && tables.stay_tied() && !Targets(config).saves("model");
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
  const bool rewritten = has_experts || spec.multimodal;
  retarget_as_parameters(spec, config, set.targets, modules);
  if (config.target_modules.all_linear || !whole.empty() || rewritten ||
      std::ranges::any_of(config.layers_pattern, may_mislead_peft)) {
    const bool ambiguous = spec.multimodal || std::ranges::any_of(modules, [&](const std::string& module) {
                             return may_be_taken_for_experts(spec, config, module);
                           });
    spell_out_targets(config, modules, /*full_names=*/ambiguous || !config.target_modules.all_linear);
  }
  // What was rewritten only for PEFT's sake selects the same tensors, so `trained` keeps the original.
  if (!rewritten || !whole.empty()) trained = adapter_settings(config);
  spell_out_saved(spec, config, set.targets);
  for (const auto& [name, values] : shift_factors(set, layout.source()))
    contents.tensors[prefix + name] = values;
  fold_scales(set, contents);
  if (shifts_base(set.config)) join_shifts(contents);
  // Otherwise PEFT would decompose the base again when it loads the adapter.
  if (is_decomposed(set.config)) config.init_lora_weights = LoraInit::uniform;
  if (const Json written = adapter_settings(config); written != trained || !contents.folding.is_null()) {
    contents.folding.update({{"trained", trained}, {"written", written}});
    contents.folding.emplace("tensors", Json::array());
  }
  contents.storage = layout.storage();
  if (spec.score) contents.record["score"] = score_json(*spec.score);
  contents.loading = base_loading(spec, layout, config, tables);
  return contents;
}

void check_unused(const Model& model, const AdapterSet& set, const StartingTensors& tensors) {
  const BaseLayout& layout = model.layout();
  const TokenTables& tables = model.tables(set);
  const BaseLayout on_disk(layout.source(), Storage::automatic);
  for (const auto& [key, stored] : tensors.others(set.parameters)) {
    // With bias: all, PEFT saves a saved module's bias a second time, under a key that it never reads.
    if (key.find(".modules_to_save.") != std::string::npos || is_idle_lora(model.spec(), tensors, key))
      continue;
    if (shifts_base(set.config) && key.ends_with(kShiftEnding)) continue;
    // A score head may start on an adapter that was trained for text, and leaves that one's head behind.
    if (model.spec().score && key.starts_with(model.spec().head + ".")) continue;
    WeightRequest request{.name = without_wrappers(key), .shape = stored.sizes().vec()};
    if (const auto buffer = set.saved_buffers.find(key); buffer != set.saved_buffers.end())
      request = buffer->second;
    const auto differs = [&, &name = key] {
      return InputError(
          "the adapter in {} holds {}, a frozen weight that differs from this model's. Save the model that "
          "it was trained on, and use that as model.path",
          tensors.folder().string(), name);
    };
    const auto table = std::ranges::find_if(tables.all(), [&](const Table& candidate) {
      const std::string module = request.name.substr(0, request.name.rfind('.'));
      return module == candidate.module || module == model.spec().table;
    });
    if (table != tables.all().end() && request.name.ends_with(".weight")) {
      // Nothing reads the original of a saved table, except a table that is tied to it.
      for (const Table& reader : tables.all()) {
        if (reader.source.name == table->source.name && !reader.saved &&
            !copies_table(on_disk, reader, stored))
          throw differs();
      }
      continue;
    }
    // After a resize, a tied head repeats the embedding's trained rows.
    if (table != tables.all().end() && table->rows && key.ends_with(".trainable_tokens_delta")) {
      const auto first = tensors.all().find(table->rows->values().name);
      if (first != tensors.all().end() && first->second.equal(stored)) continue;
    }
    if (!layout.source().contains(request.name)) {
      throw InputError(
          "the adapter in {} holds {}, which fits nothing that its config selects in this model. Was "
          "it trained on another model?",
          tensors.folder().string(), key);
    }
    if (stored.sizes() != layout.source().shape(request.name) ||
        !same_to_16_bits(stored, on_disk.read(request)).all().item<bool>()) {
      throw differs();
    }
  }
}

}  // namespace upcast
