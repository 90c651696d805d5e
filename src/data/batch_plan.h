// Which examples make up each update, and which rank takes which. Everything here is a pure function of its
// arguments, the same on every machine, so each rank can work out every rank's share without communicating.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/arithmetic.h"
#include "src/data/example_order.h"

namespace upcast {

// The most that one update takes.
struct BatchSize {
  int64_t most = 0;
  bool in_tokens = false;  // or else in examples
  bool repeats = false;    // whether it may hold an example many times, as a mixture's can
};

// Cuts an order of examples into batches. No batch crosses the end of an epoch, so the last may be short. A
// batch in tokens ends before the first example that would not fit, and a longer example goes alone.
class BatchPlan {
 public:
  // Only a batch in tokens needs `token_counts`, which must then outlive the plan.
  BatchPlan(ExampleOrder order, BatchSize size, std::span<const int32_t> token_counts = {});

  // The step that completes this many passes over the data, which may be a fraction. Never before the start.
  int64_t last_step(double epochs) const;
  Position position_after(int64_t step) const { return order_.position_after(taken_after(step), step); }
  // Steps count from 1 and run on through the epochs.
  ExampleIndices batch(int64_t step) const;

 private:
  int64_t steps_for(int64_t examples) const { return kernels::divide_up(examples, size_.most); }
  int64_t taken_after(int64_t step) const;
  void cut_next_epoch() const;

  ExampleOrder order_;
  BatchSize size_;
  std::span<const int32_t> token_counts_;
  // For batches in tokens: the examples taken since the start, after each step that has been cut so far.
  mutable std::vector<int64_t> taken_ = {0};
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
