// Which examples make up each update, and which rank takes which. Everything here is a pure function of its
// arguments, the same on every machine, so each rank can work out every rank's share without communicating.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/arithmetic.h"

namespace upcast {

// Indices of examples in a token store.
using ExampleIndices = std::vector<int64_t>;

// How an epoch's examples are ordered. Without `shuffle` it is the store's order, as in evaluation.
struct Order {
  bool shuffle = false;
  uint64_t seed = 0;
};

// How far training has got through the data. It counts examples, so it stays valid if the batch size changes.
// An epoch that has begun keeps its order if the seed or data.shuffle changes.
struct Position {
  int64_t step = 0;  // updates done
  int64_t epoch = 0;
  int64_t offset = 0;  // the examples of that epoch that have been seen
  Order order;         // of that epoch, if it has begun
};

class BatchPlan {
 public:
  // The batches that follow `start`.
  BatchPlan(int64_t examples, int64_t batch_size, Order order, Position start = {});

  int64_t steps_per_epoch() const { return steps_for(examples_); }
  // The step that completes this many passes over the data, which may be a fraction. Never before the start.
  int64_t last_step(double epochs) const;
  Position position_after(int64_t step) const;
  // Steps count from 1 and run on through the epochs. An epoch's last batch may be short.
  ExampleIndices batch(int64_t step) const;

 private:
  int64_t steps_for(int64_t examples) const { return kernels::divide_up(examples, batch_size_); }

  int64_t examples_;
  int64_t batch_size_;
  Order order_;
  Position start_;
};

// In these functions `token_counts` covers the whole store: TokenStore::token_counts().

int64_t sum_of(std::span<const int64_t> examples, std::span<const int32_t> token_counts);

// One share per rank, with about equal tokens and in the batch's order. A share is empty only when there are
// more ranks than examples.
std::vector<ExampleIndices> deal_to_ranks(std::span<const int64_t> batch,
                                          std::span<const int32_t> token_counts, int ranks);

// Packs a share into few micro-batches, none empty, of at most `token_budget` tokens each. An example longer
// than the budget goes alone.
std::vector<ExampleIndices> cut_micro_batches(std::span<const int64_t> share,
                                              std::span<const int32_t> token_counts, int64_t token_budget);

// cut_rounds() groups those micro-batches into rounds of at most `round_budget` tokens, and of at most `most`
// micro-batches unless that is 0. A round always has at least one micro-batch, even if that is over the
// budget.
using Round = std::vector<ExampleIndices>;
std::vector<Round> cut_rounds(std::span<const int64_t> share, std::span<const int32_t> token_counts,
                              int64_t token_budget, int64_t round_budget, int64_t most = 0);

}  // namespace upcast
