#include "src/model/tables/token_tables.h"

#include <algorithm>
#include <set>

#include "src/model/tables/slice_rows.h"
#include "src/support/error.h"

namespace upcast {
namespace {

WeightRequest request_for(const ModelSpec& spec, const std::string& module) {
  return {.name = module + ".weight", .shape = {spec.vocabulary, spec.table_width}};
}

// A file may keep a tied tensor under any one of its names.
WeightRequest shared_table(const ModelSpec& spec, const BaseSource& source) {
  for (const std::string& module : {spec.table, spec.decoder.embedding, spec.tied ? spec.head : spec.table}) {
    if (source.contains(module + ".weight")) return request_for(spec, module);
  }
  return request_for(spec, spec.table);
}

bool same_values(const BaseLayout& layout, WeightRequest first, WeightRequest second) {
  constexpr int64_t kRows = 1024;
  for (int64_t row = 0; row < first.shape[0]; row += kRows) {
    first.first_row = second.first_row = row;
    first.row_count = second.row_count = std::min(kRows, first.shape[0] - row);
    if (!layout.read(first).equal(layout.read(second))) return false;
  }
  return true;
}

// As in transformers, a module that the config ties keeps a stored tensor of its own if that differs.
WeightRequest source_of(const ModelSpec& spec, const BaseLayout& layout, const std::string& module) {
  WeightRequest own = request_for(spec, module);
  if (module == spec.head && !spec.tied) return own;
  WeightRequest shared = shared_table(spec, layout.source());
  const bool apart =
      own.name != shared.name && layout.source().contains(own.name) && !same_values(layout, own, shared);
  return apart ? own : shared;
}

// With PEFT's ensure_weight_tying, naming either embed_tokens or lm_head selects both.
bool names_a_tied_end(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [](const std::string& name) {
    return leaf_name(name) == "embed_tokens" || leaf_name(name) == "lm_head";
  });
}

std::vector<int64_t> configured_rows(const TokenIndices& indices, const std::vector<std::string>& modules) {
  for (const auto& [pattern, ids] : indices.by_module) {
    if (std::ranges::any_of(modules, [&](const std::string& module) { return module.ends_with(pattern); }))
      return ids;
  }
  return {};
}

}  // namespace

WeightRequest input_table(const ModelSpec& spec, const BaseLayout& layout) {
  return source_of(spec, layout, spec.decoder.embedding);
}

TokenTables::TokenTables(const Builder& builder, AdapterSet& set, const Vocabulary& vocabulary)
    : spec_(&builder.spec), layout_(&builder.layout), adapter_(&set) {
  const auto add = [&](const std::string& module, std::optional<int64_t> padding_row) {
    tables_.push_back(
        {.module = module, .source = source_of(*spec_, *layout_, module), .padding_row = padding_row});
    tables_.back().source.row_count = vocabulary.rows;
  };
  for (const StackSpec* stack : spec_->stacks()) {
    add(stack->embedding, spec_->padding_row);
    adapted_.push_back(adapter_->targets.adapts_module(stack->embedding, /*in_all_linear=*/false));
  }
  if (!adapter_->scores) {
    add(spec_->head, std::nullopt);
    head_shape_ = select_linear(set, *layout_, spec_->head, head().source, /*in_all_linear=*/false);
    adapted_.push_back(head_shape_.adapted);
  }

  const AdapterConfig& config = adapter_->config;
  const bool may_tie = config.ensure_weight_tying && tied() && !adapter_->scores;
  Targets& targets = adapter_->targets;
  const bool named = names_a_tied_end(config.modules_to_save);
  // PEFT does not tie the copies if the table has another name, or is saved as part of a parent
  // module. A new run ties them anyway. Starting adapters and version 1 runs were trained with a
  // separate head, and keep it.
  const bool new_run = !config.init_from && !layout_->source().as_first_read();
  const bool tie_copies =
      may_tie && (named || (new_run && std::ranges::any_of(tables_, [&](const Table& table) {
                              return targets.saves(table.module);
                            })));
  if (tie_copies) {
    const std::string& embedding = spec_->decoder.embedding;
    peft_ties_copies_ = named && std::ranges::count(adapted_, true) == 0 &&
                        !Targets(config).saves(embedding.substr(0, embedding.rfind('.')));
  }
  tied_lora_ = may_tie && !tie_copies && std::ranges::count(adapted_, true) > 0;
  if (tie_copies || tied_lora_) adapted_.assign(tables_.size(), tied_lora_);

  add_copies(vocabulary, tie_copies);
  add_rows(vocabulary);
}

void TokenTables::add_copies(const Vocabulary& vocabulary, bool tie) {
  Parameters& parameters = adapter_->parameters;
  const bool is_full = adapter_->config.type == AdapterType::full;  // which keeps the model's own ties
  for (Table& table : tables_) {
    const std::string key = table.module + ".weight";
    const auto twin = std::ranges::find_if(tables_, [&](const Table& other) {
      return other.saved && (tie || (is_full && other.source.name == table.source.name));
    });
    if (twin != tables_.end()) {
      table.saved = twin->saved;
      parameters.alias(key, *table.saved, /*transposed=*/false);
    } else if (tie || adapter_->targets.saves(table.module)) {
      table.saved =
          &parameters.add({.name = key,
                           .shape = table.source.part_shape(),
                           .initialise = table_rows(*layout_, table.source, vocabulary, is_head(table), {}),
                           .layout = FileLayout::growing});
    }
  }
}

void TokenTables::add_rows(const Vocabulary& vocabulary) {
  const TokenIndices& indices = adapter_->config.trainable_token_indices;
  const std::vector<std::string> embedding_names = {spec_->table, spec_->decoder.embedding};
  for (const auto& entry : indices.by_module) {
    if (configured_rows({.by_module = {entry}}, {spec_->table, spec_->decoder.embedding, spec_->head})
            .empty()) {
      throw InputError(
          "adapter.trainable_token_indices: '{}' must name {} or {}, and list at least one token",
          entry.first, spec_->table, spec_->head);
    }
  }
  const std::vector<int64_t> of_embedding =
      indices.by_module.empty() ? indices.input_embedding : configured_rows(indices, embedding_names);
  std::vector<int64_t> of_head = configured_rows(indices, {spec_->head});
  // PEFT makes T5's head follow the embedding's rows even where it is a tensor of its own.
  const bool head_follows = tied() || (spec_->encoder && vocabulary.fresh.empty());
  if (of_head.empty() && head_follows) of_head = of_embedding;

  for (Table& table : tables_) {
    std::vector<int64_t> ids = is_head(table) ? of_head : of_embedding;
    const bool configured = !ids.empty();
    const std::set<int64_t> known(ids.begin(), ids.end());
    if (configured &&
        (known.size() < ids.size() || *known.begin() < 0 || *known.rbegin() >= vocabulary.rows)) {
      throw InputError("adapter.trainable_token_indices must be distinct ids from 0 to {}",
                       vocabulary.rows - 1);
    }
    std::ranges::copy_if(vocabulary.fresh, std::back_inserter(ids),
                         [&](int64_t id) { return !known.contains(id); });
    if (ids.empty() || table.saved) continue;

    const Table& first = tables_.front();
    if (first.rows && first.rows->ids() == ids &&
        (is_head(table) ? head_follows : first.source.name == table.source.name)) {
      table.rows = first.rows;
      continue;
    }
    const std::string& module = &table == &first ? spec_->table : table.module;
    table.rows.emplace(adapter_->parameters.add(
                           {.name = module + ".token_adapter.trainable_tokens_delta",
                            .shape = {std::ssize(ids), spec_->table_width},
                            .initialise = table_rows(*layout_, table.source, vocabulary, is_head(table), ids),
                            .layout = FileLayout::growing,
                            .may_be_absent = !configured}),
                       ids);
  }
}

// A head that trains needs each token's whole softmax at once, and DoRA every row for its norms.
bool TokenTables::needs_all_rows(const Table& table) const {
  return is_head(table) ? adapted(table) || table.rows : adapted(table) && adapter_->config.use_dora;
}

void TokenTables::finish(Builder& builder, std::deque<TokenTables>& of_sets) {
  std::vector<const Table*> tables;
  for (const TokenTables& own : of_sets) {
    for (const Table& table : own.tables_) tables.push_back(&table);
  }
  for (const Table* const unsliced : tables) {
    const Table& first = *unsliced;
    if (!first.slices.empty()) continue;
    WeightRequest request = first.source;
    const int64_t rows = request.row_count;

    std::vector<Table*> sharing;
    bool is_read = false;
    bool whole = false;
    for (TokenTables& own : of_sets) {
      for (Table& table : own.tables_) {
        if (table.source.name != request.name) continue;
        sharing.push_back(&table);
        is_read |= !table.saved;
        whole |= !table.saved && own.needs_all_rows(table);
      }
    }

    std::vector<TableSlice> slices;
    const int64_t step = whole || !is_read ? rows : rows_per_slice(builder.spec, builder.spec.table_width);
    for (request.first_row = 0; request.first_row < rows; request.first_row += step) {
      request.row_count = std::min(step, rows - request.first_row);
      const WeightId id = is_read ? builder.layout.add(builder.layout.add_unit(first.module), request)
                                  : builder.layout.add_replaced(request);
      slices.push_back({id, request.first_row, request.row_count});
    }
    for (Table* table : sharing) table->slices = slices;
  }
  for (TokenTables& own : of_sets) own.add_adapters();
}

void TokenTables::add_adapters() {
  AdapterSet& adapter = *adapter_;
  if (tied_lora_ && (!adapter.plain_lora() || spec_->encoder)) {
    throw InputError("adapter.ensure_weight_tying can tie only plain LoRA on a decoder's embedding and head");
  }
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (adapted_[i] && tables_[i].rows && !adapter.plain_lora()) {
      throw InputError(
          "{} has new or repaired token rows, which only plain LoRA can share a table with. "
          "Take it out of adapter.target_modules, or put it in adapter.modules_to_save. "
          "With model.untrained_rows=keep, no row is repaired",
          tables_[i].module);
    }
    if (adapted_[i] && !is_head(tables_[i])) add_embedding_lora(adapter, *layout_, tables_[i]);
  }

  if (adapter_->scores || !changes(head())) return;
  ProjectionAdapters adapters;
  if (tied_lora_) {
    const LoraFactors& lora = *tables_.front().lora;
    adapters.lora = {
        .members = {{.a = &adapter.parameters.alias(spec_->head + ".lora_A.weight", *lora.b, true),
                     .b = &adapter.parameters.alias(spec_->head + ".lora_B.weight", *lora.a, true),
                     .scale = lora.scale,
                     .dropout_key = dropout_key_of(spec_->head)}},
        .dropout = static_cast<float>(adapter.config.lora_dropout)};
  } else {
    head_shape_.adapted = adapted(head());
    adapters = upcast::add_adapters(adapter, {&head_shape_, 1});
  }
  const Linear::Part part{.module = spec_->head,
                          .out = head_shape_.out,
                          .weight = {head().slices[0].id, {adapter, head().saved}}};
  trained_head_ = std::make_unique<Linear>(std::vector{part}, PerSet(adapter, std::move(adapters)));
}

const Table& TokenTables::embedding(const StackSpec& stack) const {
  return *std::ranges::find(tables_, stack.embedding, &Table::module);
}

}  // namespace upcast
