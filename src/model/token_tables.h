// The modules that hold a row per token: the embedding (T5 has one per stack) and the head. This decides
// which of them share frozen rows and trainable ones, and what a merge or an export makes of that.
#pragma once

#include <memory>

#include "src/model/linear.h"
#include "src/model/table.h"
#include "src/model/vocabulary.h"

namespace upcast {

// The stored table that the decoder's inputs are looked up in.
WeightRequest input_table(const ModelSpec& spec, const BaseLayout& layout);

class TokenTables {
 public:
  // Declares their units and all their parameters.
  TokenTables(Builder& builder, const Vocabulary& vocabulary);

  const std::vector<Table>& all() const { return tables_; }
  const Table& embedding(const StackSpec& stack) const;
  const Table& head() const { return tables_.back(); }
  bool adapted(const Table& table) const { return adapted_[&table - tables_.data()]; }
  // The head as a product, if any of it trains; its table is then one slice. Null otherwise.
  const Linear* trained_head() const { return trained_head_.get(); }

  // Whether the embedding and the head are still one table.
  bool stay_tied() const { return tied() && trained_alike(tables_.front(), head()); }
  // Throws InputError if a merge would untie tables that are served only tied.
  void check_mergeable() const;
  // Modules that are tied and trained alike stay tied; any other gets a tensor of its own.
  void add_to_merge(std::vector<WeightEdit>& edits, MergeOptions& options) const;

  // PEFT has trainable rows only for LoRA, only on tables with no other adapter, and always ties T5's. It
  // ties copies only of tables that modules_to_save names themselves. Where it cannot hold what trained,
  // these are the tables as they now are, by module, to export as modules_to_save. Otherwise this is empty,
  // and token_indices() describes the rows.
  NamedTensors whole_tables() const;
  TokenIndices token_indices() const;

 private:
  void add_copies(Builder& builder, const Vocabulary& vocabulary, bool tie);
  void add_rows(Builder& builder, const Vocabulary& vocabulary);
  void add_slices(Builder& builder);
  void add_adapters(Builder& builder);

  bool tied() const { return head().source.name == tables_.front().source.name; }
  bool changes(const Table& table) const { return table.trains() || adapted(table); }
  bool peft_can_hold_rows() const;
  bool trained_alike(const Table& first, const Table& second) const;
  at::Tensor delta(const Table& table, const at::Tensor& base, int64_t first_row) const;

  const ModelSpec* spec_;
  const BaseLayout* layout_;
  const Adapter* adapter_;
  std::vector<Table> tables_;  // the embeddings, then the head
  std::vector<bool> adapted_;  // per table
  Linear::Part head_part_;
  std::unique_ptr<Linear> trained_head_;
  bool tied_lora_ = false;
  bool peft_ties_copies_ =
      true;  // false where they are tied, and PEFT would not tie them under these settings
};

}  // namespace upcast
