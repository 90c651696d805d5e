#include "src/data/batch_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <queue>
#include <stdexcept>

namespace upcast {
namespace {

// SplitMix64's output function.
uint64_t mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// Where a keyed permutation of [0, size) sends `position`, without building the permutation: a Feistel
// network permutes the enclosing power of four, and is applied again until the value is back in range.
// Resumed runs depend on these values, so they must never change.
int64_t permute(int64_t position, int64_t size, uint64_t key) {
  constexpr int kRounds = 8;
  // Narrower halves than 4 bits reach too few permutations to shuffle a small data set evenly.
  const int half = std::max(4, (static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1))) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(position);
  do {
    uint64_t left = value >> half;
    uint64_t right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      left ^= mix(mix(key + round) ^ right) & mask;
      std::swap(left, right);
    }
    value = left << half | right;
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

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

BatchPlan::BatchPlan(int64_t examples, int64_t batch_size, Order order, Position start)
    : examples_(examples), batch_size_(std::min(batch_size, examples)), order_(order), start_(start) {
  if (batch_size_ < 1) throw std::invalid_argument("A batch plan needs examples and a positive batch size");
}

int64_t BatchPlan::last_step(double epochs) const {
  const double left = epochs - static_cast<double>(start_.epoch);
  const auto steps = [](double count) {
    return std::max<int64_t>(0, static_cast<int64_t>(std::ceil(count)));
  };
  const auto per_epoch = static_cast<double>(steps_per_epoch());
  if (start_.offset == 0) return start_.step + steps(left * per_epoch);
  if (left >= 1) return start_.step + steps_for(examples_ - start_.offset) + steps((left - 1) * per_epoch);
  const double unseen = left * static_cast<double>(examples_) - static_cast<double>(start_.offset);
  return start_.step + steps(unseen / static_cast<double>(batch_size_));
}

Position BatchPlan::position_after(int64_t step) const {
  if (step < start_.step) throw std::invalid_argument("Steps count from the plan's start");
  const int64_t done = step - start_.step;
  const int64_t later = done - steps_for(examples_ - start_.offset);
  if (later < 0)
    return {step, start_.epoch, start_.offset + done * batch_size_,
            start_.offset > 0 ? start_.order : order_};
  return {step, start_.epoch + 1 + later / steps_per_epoch(), later % steps_per_epoch() * batch_size_,
          order_};
}

ExampleIndices BatchPlan::batch(int64_t step) const {
  const Position first = position_after(step - 1);
  ExampleIndices indices(std::min(batch_size_, examples_ - first.offset));
  std::iota(indices.begin(), indices.end(), first.offset);
  if (first.order.shuffle) {
    const uint64_t key = mix(mix(first.order.seed) + first.epoch);
    for (int64_t& index : indices) index = permute(index, examples_, key);
  }
  return indices;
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
