// An objective turns a readout's values into a loss, its gradient and named metrics.
//
// The loss of a batch is a sum over its micro-batches on all ranks, divided once by denominator(). So it does
// not depend on the number of ranks, or on how examples are packed.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "src/model/readout/readout.h"
#include "src/support/metrics.h"

namespace upcast {

// Of a batch, over all ranks.
struct BatchCounts {
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t supervised = 0;

  BatchCounts operator+(const BatchCounts& other) const {
    return {examples + other.examples, tokens + other.tokens, supervised + other.supervised};
  }
};

// Every objective has a sum of this name: the loss before its division.
inline constexpr const char* kLoss = "loss";

// Named fp64 scalars on the device, to add to. They reach the host together, once a batch.
using DeviceSums = std::map<std::string, at::Tensor>;
// The same on the host, summed over the ranks.
using Sums = std::map<std::string, double>;

class Objective {
 public:
  virtual ~Objective() = default;

  // The names of its sums besides kLoss.
  virtual std::vector<std::string> sum_names() const = 0;
  virtual double denominator(const BatchCounts& counts) const = 0;
  // Whether kLoss is the plain sum of the values. The readout then finds the gradient in forward.
  virtual bool sums_values() const { return false; }

  // Adds one micro-batch to the sums, without waiting for the device. Returns the gradient of kLoss with
  // respect to the values, in fp32, or nothing if sums_values().
  virtual at::Tensor add(const MicroBatch& batch, const ReadoutValues& readout,
                         const DeviceSums& sums) const = 0;

  // What to report besides the loss, for a batch or a whole evaluation. `evaluates` says whether the sums are
  // of passes without a gradient.
  virtual Metrics metrics(const Sums& sums, const BatchCounts& counts, bool evaluates) const = 0;
};

}  // namespace upcast
