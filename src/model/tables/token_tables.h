// The modules that hold a row per token, under one adapter set: the embedding (T5 has one per stack) and the
// head. This decides which of them share frozen rows and trainable ones.
#pragma once

#include <memory>

#include "src/model/layers/linear.h"
#include "src/model/tables/table.h"
#include "src/model/tables/vocabulary.h"

namespace upcast {

// The stored table that the decoder's inputs are looked up in.
WeightRequest input_table(const ModelSpec& spec, const BaseLayout& layout);

class TokenTables {
 public:
  // Declares the set's trainable copies and rows. The tables cannot be used before finish().
  TokenTables(const Builder& builder, AdapterSet& set, const Vocabulary& vocabulary);
  // Declares the frozen slices, which all the sets of a model share, and then each set's adapters.
  static void finish(Builder& builder, std::deque<TokenTables>& of_sets);

  const std::vector<Table>& all() const { return tables_; }
  const Table& embedding(const StackSpec& stack) const;
  // Under a score head the model has none, and this is the embedding.
  const Table& head() const { return tables_.back(); }
  bool adapted(const Table& table) const { return adapted_[&table - tables_.data()]; }
  bool changes(const Table& table) const { return table.trains() || adapted(table); }
  // The head as a Linear, if any of it trains; its table is then one slice. Null otherwise.
  const Linear* trained_head() const { return trained_head_.get(); }

  // Whether the embedding and the head are still one table.
  bool stay_tied() const { return tied() && trained_alike(tables_.front(), head()); }
  // Throws InputError if a merge would untie the tables of a model that inference servers load only tied.
  void check_mergeable() const;
  // Modules that are tied and trained alike stay tied; any other gets a tensor of its own.
  void add_edits(ModelEdits& edits) const;
  // What the rows and adapters of `table` add to a slice whose frozen values are `base`.
  at::Tensor delta(const Table& table, const at::Tensor& base, int64_t first_row) const;
  // False where the trainable copies are tied, and PEFT would not tie them under the same settings.
  bool peft_ties_copies() const { return peft_ties_copies_; }

 private:
  void add_copies(const Vocabulary& vocabulary, bool tie);
  void add_rows(const Vocabulary& vocabulary);
  void add_adapters();

  bool tied() const { return head().source.name == tables_.front().source.name; }
  bool is_head(const Table& table) const { return &table == &head() && !adapter_->scores; }
  bool needs_all_rows(const Table& table) const;
  bool trained_alike(const Table& first, const Table& second) const;

  const ModelSpec* spec_;
  const BaseLayout* layout_;
  AdapterSet* adapter_;
  std::vector<Table> tables_;  // the embeddings, then the head
  std::vector<bool> adapted_;  // per table
  LinearShape head_shape_;
  std::unique_ptr<Linear> trained_head_;
  bool tied_lora_ = false;
  bool peft_ties_copies_ = true;
};

}  // namespace upcast
