#include "src/data/batch_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>
#include <stdexcept>

namespace upcast {
namespace {

// Puts the examples into bins, longest first. `choose` gets each bin's tokens so far and the example's, and
// returns a bin, or the number of bins to open another. Each bin keeps the examples' order.
template <class Choose>
std::vector<ExampleIndices> fill_bins(std::span<const int64_t> examples,
                                      std::span<const int32_t> token_counts, size_t initial_bins,
                                      Choose choose) {
  const auto tokens = [&](size_t place) -> int64_t { return token_counts[examples[place]]; };
  std::vector<size_t> longest_first(examples.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::sort(longest_first, [&](size_t a, size_t b) {
    return tokens(a) != tokens(b) ? tokens(a) > tokens(b) : a < b;
  });

  std::vector<int64_t> loads(initial_bins);
  std::vector<size_t> bin_of(examples.size());
  for (const size_t place : longest_first) {
    const size_t bin = bin_of[place] = choose(loads, tokens(place));
    if (bin == loads.size()) loads.push_back(0);
    loads[bin] += tokens(place);
  }
  std::vector<ExampleIndices> bins(loads.size());
  for (size_t place = 0; place < examples.size(); ++place) bins[bin_of[place]].push_back(examples[place]);
  return bins;
}

}  // namespace

BatchPlan::BatchPlan(ExampleOrder order, BatchSize size, std::span<const int32_t> token_counts)
    : order_(std::move(order)), size_(size), token_counts_(token_counts) {
  if (size.most < 1) throw std::invalid_argument("A batch plan needs a positive batch size");
  if (size.in_tokens && std::ssize(token_counts) != order_.examples())
    throw std::invalid_argument("A batch in tokens needs the examples' lengths");
  if (!size.in_tokens) size_.most = std::min(size.most, order_.examples());
}

void BatchPlan::cut_next_epoch() const {
  constexpr int64_t kChunk = 1 << 16;
  int64_t taken = taken_.back();
  const int64_t end = taken + order_.examples() - order_.position_after(taken, 0).data.offset;
  for (int64_t tokens = 0; taken < end;) {
    for (const int64_t example : order_.next(taken, std::min(kChunk, end - taken))) {
      if (tokens > 0 && tokens + token_counts_[example] > size_.most) {
        taken_.push_back(taken);
        tokens = 0;
      }
      tokens += token_counts_[example];
      ++taken;
    }
  }
  taken_.push_back(end);
}

int64_t BatchPlan::taken_after(int64_t step) const {
  const int64_t done = step - order_.start().step;
  if (done < 0) throw std::invalid_argument("Steps count from the plan's start");
  if (size_.in_tokens) {
    while (std::ssize(taken_) <= done) cut_next_epoch();
    return taken_[done];
  }
  const int64_t examples = order_.examples();
  const int64_t unseen = examples - order_.start().data.offset;
  const int64_t later = done - steps_for(unseen);
  if (later < 0) return done * size_.most;
  return unseen + later / steps_for(examples) * examples + later % steps_for(examples) * size_.most;
}

int64_t BatchPlan::last_step(double epochs) const {
  const int64_t first = order_.start().step;
  const int64_t examples = order_.examples();
  const int64_t offset = order_.start().data.offset;
  const double left = epochs - static_cast<double>(order_.start().data.epoch);
  const double unseen = left * static_cast<double>(examples) - static_cast<double>(offset);
  const auto whole = [](double count) {
    return std::max<int64_t>(0, static_cast<int64_t>(std::ceil(count)));
  };
  if (size_.in_tokens) {
    while (taken_.back() < whole(unseen)) cut_next_epoch();
    return first + (std::ranges::lower_bound(taken_, whole(unseen)) - taken_.begin());
  }
  const auto per_epoch = static_cast<double>(steps_for(examples));
  if (offset == 0) return first + whole(left * per_epoch);
  if (left >= 1) return first + steps_for(examples - offset) + whole((left - 1) * per_epoch);
  return first + whole(unseen / static_cast<double>(size_.most));
}

ExampleIndices BatchPlan::batch(int64_t step) const {
  const int64_t taken = taken_after(step - 1);
  return order_.next(taken, taken_after(step) - taken);
}

std::vector<ExampleIndices> deal_to_ranks(std::span<const int64_t> batch,
                                          std::span<const int32_t> token_counts, int ranks) {
  using Load = std::pair<int64_t, size_t>;  // tokens, and the rank
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int rank = 0; rank < ranks; ++rank) lightest.emplace(0, rank);
  return fill_bins(batch, token_counts, ranks, [&](const std::vector<int64_t>&, int64_t tokens) {
    const auto [load, rank] = lightest.top();
    lightest.pop();
    lightest.emplace(load + tokens, rank);
    return rank;
  });
}

std::vector<ExampleIndices> cut_micro_batches(std::span<const int64_t> share,
                                              std::span<const int32_t> token_counts, int64_t token_budget) {
  return fill_bins(share, token_counts, 0, [&](const std::vector<int64_t>& loads, int64_t tokens) -> size_t {
    return std::ranges::find_if(loads, [&](int64_t load) { return load + tokens <= token_budget; }) -
           loads.begin();
  });
}

int64_t sum_of(std::span<const int64_t> examples, std::span<const int32_t> token_counts) {
  int64_t sum = 0;
  for (const int64_t example : examples) sum += token_counts[example];
  return sum;
}

std::vector<Round> cut_rounds(std::span<const int64_t> share, std::span<const int32_t> token_counts,
                              int64_t token_budget, int64_t round_budget, int64_t most) {
  std::vector<Round> rounds;
  int64_t tokens = 0;
  for (ExampleIndices& micro_batch : cut_micro_batches(share, token_counts, token_budget)) {
    const int64_t size = sum_of(micro_batch, token_counts);
    if (rounds.empty() || tokens + size > round_budget || std::ssize(rounds.back()) == most) {
      rounds.emplace_back();
      tokens = 0;
    }
    rounds.back().push_back(std::move(micro_batch));
    tokens += size;
  }
  return rounds;
}

}  // namespace upcast
