// The order in which training takes its examples: an endless sequence, and a pure function of the seed and of
// where it starts. Resumed runs depend on it, so it must never change.
#pragma once

#include <cstdint>
#include <vector>

namespace upcast {

// Indices of examples in a token store.
using ExampleIndices = std::vector<int64_t>;

// How an epoch's examples are ordered. Without `shuffle` it is the store's order, as in evaluation.
struct Order {
  bool shuffle = false;
  uint64_t seed = 0;
};

// How far training has got through some examples. It counts examples, so it stays valid if the batch size
// changes. An epoch that has begun keeps its order if the seed or data.shuffle changes.
struct Cursor {
  int64_t epoch = 0;
  int64_t offset = 0;  // the examples of that epoch that have been seen
  Order order;         // of that epoch, if it has begun
};

struct Position {
  int64_t step = 0;  // updates done
  Cursor data;
  std::vector<Cursor> sources;  // of a mixture, or empty at its beginning
};

// A source of a mixture. The sources lie end to end in the store.
struct SourceShare {
  int64_t examples = 0;
  double share = 0;  // the shares add up to 1
};

// Without a mixture, each epoch takes every example once. With one, the sources take turns by their shares,
// and each goes through epochs of its own. The data's epoch is then only a length: all the sources' examples.
class ExampleOrder {
 public:
  ExampleOrder(int64_t examples, Order order, Position start = {}, std::vector<SourceShare> mixture = {});

  int64_t examples() const { return examples_; }
  const Position& start() const { return start_; }

  // Here `taken` counts examples from the start.
  ExampleIndices next(int64_t taken, int64_t count) const;
  Position position_after(int64_t taken, int64_t step) const;

 private:
  class Turns;
  Cursor cursor_of(size_t source, int64_t drawn) const;

  int64_t examples_;
  Order order_;
  Position start_;
  std::vector<SourceShare> mixture_;
  std::vector<int64_t> firsts_;  // each source's first example
};

}  // namespace upcast
