// A table of rows as one module sees it under one adapter set, and the lookup in it. Tokens, learned
// positions and T5's position biases are all such tables.
#pragma once

#include <optional>
#include <vector>

#include "src/adapter/lora.h"
#include "src/model/builder.h"

namespace upcast {

struct TableSlice {
  WeightId id;
  int64_t first_row = 0;
  int64_t rows = 0;
};

// Rows that train and take the place of frozen ones: PEFT's trainable_token_indices.
class TokenRows {
 public:
  TokenRows(const Parameter& values, std::vector<int64_t> ids) : values_(&values), ids_(std::move(ids)) {}

  const Parameter& values() const { return *values_; }  // [ids, width]
  const std::vector<int64_t>& ids() const { return ids_; }
  const at::Tensor& device_ids() const;
  // For each of `ids`, its row in values(), or -1.
  at::Tensor places(const at::Tensor& ids, int64_t table_rows) const;

 private:
  const Parameter* values_;
  std::vector<int64_t> ids_;
  // Made on first use, when the device is known.
  mutable at::Tensor device_ids_;
  mutable at::Tensor places_;
};

struct Table {
  std::string module;
  WeightRequest source;            // all the rows, new ones too
  std::vector<TableSlice> slices;  // of the source, shared with the modules that are tied to this one
  std::optional<int64_t> padding_row;

  const Parameter* saved = nullptr;  // a trainable copy, used instead of the slices
  std::optional<TokenRows> rows;
  std::optional<LoraFactors> lora;       // of an embedding: A is [r, rows] and B is [width, r]
  const Parameter* magnitude = nullptr;  // DoRA's, [width]; the table is then one slice

  bool trains() const { return saved || rows || lora; }
  const Parameter* trained_rows() const { return rows ? &rows->values() : nullptr; }

  // Looks up those of `ids` that lie in one slice. `partial` is the result of the earlier slices, and is
  // undefined for the first slice.
  at::Tensor look_up_slice(const StagePass& pass, size_t slice, const at::Tensor& ids,
                           const at::Tensor& partial) const;
  // Finishes the lookup with the last slice, and applies the trained rows and adapters. fp32 [ids, width].
  at::Tensor forward(const StagePass& pass, const at::Tensor& ids, const at::Tensor& partial) const;
  void backward(const StagePass& pass, const at::Tensor& ids, at::Tensor gradient) const;

  // What `rows`, `lora` and `magnitude` add to a slice whose frozen values are `base`.
  at::Tensor delta(const at::Tensor& base, int64_t first_row) const;
};

// Adds LoRA, or DoRA, to an embedding.
void add_embedding_lora(AdapterSet& adapter, const BaseLayout& layout, Table& table);

// Declares a table that no other module shares, in the builder's unit, with its adapters and their edits.
PerSet<Table> small_table(Builder& builder, const std::string& module, int64_t rows, int64_t width);

}  // namespace upcast
