// The edits that a merge makes to the embedding and the head.
#include <algorithm>

#include "src/model/tables/token_tables.h"
#include "src/support/error.h"

namespace upcast {

bool TokenTables::trained_alike(const Table& first, const Table& second) const {
  const bool own_adapter = !tied_lora_ && (adapted(first) || adapted(second));
  // An export may hold a tied table as two copies.
  const bool same_copy =
      first.saved == second.saved || (first.saved && second.saved && first.saved->value.defined() &&
                                      first.saved->value.equal(second.saved->value));
  return same_copy && first.trained_rows() == second.trained_rows() && !own_adapter;
}

at::Tensor TokenTables::delta(const Table& table, const at::Tensor& base, int64_t first_row) const {
  at::Tensor change = table.delta(base, first_row);
  if (is_head(table) && adapted(table)) change.add_(trained_head_->delta(*adapter_, 0)(base));
  return change;
}

void TokenTables::check_mergeable() const {
  // Only LoRA has ensure_weight_tying, so with another adapter type the user cannot choose whether to untie.
  const AdapterConfig& config = adapter_->config;
  if (spec_->served_only_tied && !adapter_->scores && tied() && config.type != AdapterType::lora &&
      config.type != AdapterType::full && !config.init_from && !layout_->source().as_first_read() &&
      std::ranges::any_of(tables_, [&](const Table& table) { return table.saved || adapted(table); })) {
    throw InputError(
        "adapter.type={} trains Gemma's embedding and head apart, and vLLM and llama.cpp read a merged Gemma "
        "only with the two tied. Use adapter.type=lora, or leave both tables out. For a merge that only "
        "transformers is to load, export the adapter and merge it as adapter.init_from",
        choice_name(config.type));
  }
}

void TokenTables::add_edits(ModelEdits& edits) const {
  for (const Table& table : tables_) {
    const Table& owner = *std::ranges::find_if(
        tables_, [&](const Table& other) { return other.source.name == table.source.name; });
    const std::string own_name = table.module + ".weight";
    if (&owner != &table && trained_alike(owner, table)) {
      if (own_name != table.source.name) edits.dropped.push_back(own_name);
      continue;
    }
    // A classifier has no head, so it would not find an embedding that is stored under the head's name.
    const bool is_renamed =
        &owner != &table || (adapter_->scores && table.source.name == spec_->head + ".weight");
    // transformers would keep a stale copy under the module's own name in place of the edited table.
    if (!is_renamed && own_name != table.source.name) edits.dropped.push_back(own_name);
    for (const TableSlice& slice : table.slices) {
      WeightEdit edit{.weight = slice.id, .output_name = is_renamed ? own_name : ""};
      if (table.saved) {
        edit.replacement = table.saved->value.narrow(0, slice.first_row, slice.rows);
      } else if (changes(table)) {
        edit.delta = [this, &table, slice](const at::Tensor& base) {
          return delta(table, base, slice.first_row);
        };
      }
      if (changes(table) || is_renamed) edits.weights.push_back(std::move(edit));
    }
  }

  if (head().source.row_count != spec_->vocabulary)
    edits.config_patch["vocab_size"] = head().source.row_count;
  // Untie in config.json too. That includes a base whose config says tied while its files hold a different
  // head, because vLLM would not load that head.
  if (!spec_->tied || stay_tied() || adapter_->scores) return;
  edits.config_patch["tie_word_embeddings"] = false;
  // In T5 that setting would also switch off the scaling of the head's input.
  if (spec_->encoder) edits.config_patch["scale_decoder_outputs"] = spec_->head_input_scale != 1;
}

}  // namespace upcast
