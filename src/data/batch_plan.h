// Which examples make up each update, and which rank takes which. Everything here is a pure function of its
// arguments, the same on every machine, so each rank can work out every rank's share without communicating.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace upcast {

// Positions in a token store.
using ExampleIndices = std::vector<int64_t>;

class BatchPlan {
 public:
  // Without `shuffle`, every epoch is in store order, which also suits evaluation.
  BatchPlan(int64_t examples, int64_t batch_size, bool shuffle, uint64_t seed);

  int64_t steps_per_epoch() const { return (examples_ + batch_size_ - 1) / batch_size_; }
  // Steps count from 1 and run on through the epochs. An epoch's last batch may be short.
  ExampleIndices batch(int64_t step) const;

 private:
  int64_t examples_;
  int64_t batch_size_;
  bool shuffle_;
  uint64_t seed_;
};

// In both functions `token_counts` covers the whole store: TokenStore::token_counts().

// One share per rank, with about equal tokens and in the batch's order. A share is empty only when there are
// more ranks than examples.
std::vector<ExampleIndices> deal_to_ranks(std::span<const int64_t> batch,
                                          std::span<const int32_t> token_counts, int ranks);

// Packs a share into few micro-batches, none empty, of at most `token_budget` tokens each. An example longer
// than the budget goes alone.
std::vector<ExampleIndices> cut_micro_batches(std::span<const int64_t> share,
                                              std::span<const int32_t> token_counts, int64_t token_budget);

}  // namespace upcast
