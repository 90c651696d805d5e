#include "src/data/example_order.h"

#include <algorithm>
#include <bit>
#include <queue>
#include <span>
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

// The cursor `count` examples on, among `examples`. A new epoch takes `order`.
Cursor advanced(const Cursor& cursor, int64_t count, int64_t examples, Order order) {
  const int64_t offset = cursor.offset + count;
  return {cursor.epoch + offset / examples, offset % examples,
          cursor.offset > 0 && offset < examples ? cursor.order : order};
}

int64_t example_at(const Cursor& cursor, int64_t examples) {
  if (!cursor.order.shuffle) return cursor.offset;
  return permute(cursor.offset, examples, mix(mix(cursor.order.seed) + cursor.epoch));
}

}  // namespace

// Whose turn it is. Each source draws at even intervals of 1 / share, and the turns are the draws in the
// order of their times. So over any span of time, a source is within one draw of its share. The sources'
// first draws are staggered, or those with equal shares would always come in a row.
class ExampleOrder::Turns {
 public:
  Turns(std::span<const SourceShare> mixture, int64_t taken) : mixture_(mixture) {
    // At most `taken` draws come before this time.
    const auto time = static_cast<double>(taken - std::ssize(mixture) - 1);
    int64_t behind = taken;
    for (size_t source = 0; source < mixture.size(); ++source) {
      int64_t draws = std::max<int64_t>(0, static_cast<int64_t>(time * mixture[source].share) - 2);
      while (time_of(source, draws) < time) ++draws;
      drawn.push_back(draws);
      waiting_.emplace(time_of(source, draws), source);
      behind -= draws;
    }
    for (; behind > 0; --behind) take();
  }

  size_t take() {
    const size_t source = waiting_.top().second;
    waiting_.pop();
    waiting_.emplace(time_of(source, ++drawn[source]), source);
    return source;
  }

  std::vector<int64_t> drawn;  // by each source, so far

 private:
  double time_of(size_t source, int64_t draw) const {
    const double stagger = (static_cast<double>(source) + 0.5) / static_cast<double>(mixture_.size());
    return (static_cast<double>(draw) + stagger) / mixture_[source].share;
  }

  using Draw = std::pair<double, size_t>;
  std::span<const SourceShare> mixture_;
  std::priority_queue<Draw, std::vector<Draw>, std::greater<>> waiting_;
};

ExampleOrder::ExampleOrder(int64_t examples, Order order, Position start, std::vector<SourceShare> mixture)
    : examples_(examples), order_(order), start_(std::move(start)), mixture_(std::move(mixture)) {
  if (examples < 1) throw std::invalid_argument("An order needs examples");
  start_.sources.resize(mixture_.size());
  for (int64_t first = 0; const SourceShare& source : mixture_)
    firsts_.push_back(std::exchange(first, first + source.examples));
}

// Each source has a seed of its own, or two of one size, such as a corpus and its translation, would keep
// step.
Cursor ExampleOrder::cursor_of(size_t source, int64_t drawn) const {
  return advanced(start_.sources[source], drawn, mixture_[source].examples,
                  {order_.shuffle, order_.seed ^ mix(source)});
}

ExampleIndices ExampleOrder::next(int64_t taken, int64_t count) const {
  ExampleIndices indices(count);
  if (mixture_.empty()) {
    for (int64_t& index : indices)
      index = example_at(advanced(start_.data, taken++, examples_, order_), examples_);
    return indices;
  }
  Turns turns(mixture_, taken);
  for (int64_t& index : indices) {
    const size_t source = turns.take();
    index =
        firsts_[source] + example_at(cursor_of(source, turns.drawn[source] - 1), mixture_[source].examples);
  }
  return indices;
}

Position ExampleOrder::position_after(int64_t taken, int64_t step) const {
  Position position{step, advanced(start_.data, taken, examples_, order_)};
  if (mixture_.empty()) return position;
  const Turns turns(mixture_, taken);
  for (size_t source = 0; source < mixture_.size(); ++source)
    position.sources.push_back(cursor_of(source, turns.drawn[source]));
  return position;
}

}  // namespace upcast
