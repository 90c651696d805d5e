// An objective turns a readout's values into a loss, its gradient and named metrics.
//
// The loss of a batch is a sum over its micro-batches on all ranks, divided once by denominator(). So it does
// not depend on the number of ranks, or on how examples are packed.
#pragma once

#include <algorithm>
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
  int64_t rejected = 0;  // the tokens of pairs' rejected answers

  BatchCounts operator+(const BatchCounts& other) const {
    return {examples + other.examples, tokens + other.tokens, supervised + other.supervised,
            rejected + other.rejected};
  }
};

// Every objective has a sum of this name: the loss before its division.
inline constexpr const char* kLoss = "loss";

// Named fp64 scalars on the device, to add to. They reach the host together, once a batch.
struct DeviceSums {
  std::vector<std::string> names;
  at::Tensor values;

  at::Tensor at(std::string_view name) const { return from(name, 1).squeeze(0); }
  // That sum and those after it, `count` in all.
  at::Tensor from(std::string_view name, int64_t count) const {
    return values.narrow(0, std::ranges::find(names, name) - names.begin(), count);
  }
};
// The same on the host, summed over the ranks.
using Sums = std::map<std::string, double>;

// What an objective may know of the batch that a micro-batch is part of. Each tensor is on the device, and
// has a row for each example, at its PackedExample::place.
struct WholeBatch {
  BatchCounts counts;
  // These two are as Objective::needs() asks. Undefined stands for zeros, in a pass whose loss is not used.
  at::Tensor reference;  // fp32: the reference model's log-probability of each answer
  at::Tensor surveyed;   // fp64: what Objective::survey() returned
  at::Tensor notes;  // fp32, if the task has any: for the objective to write each example's term of kLoss in
};

// A loss in which examples depend on each other needs their log-probabilities before the first gradient. They
// come from a walk of their own, forward only.
enum class Survey {
  none,
  batch,
  mismatched,  // each prompt with the completion of another example
};

class Objective {
 public:
  virtual ~Objective() = default;

  struct Needs {
    bool reference = false;
    Survey survey = Survey::none;
  };
  virtual Needs needs() const { return {}; }
  // On the host, in fp64: from the surveyed answers' log-probabilities, [examples, answers].
  virtual at::Tensor survey(const at::Tensor& /*policy*/, const at::Tensor& /*reference*/) const {
    return {};
  }

  // The names of its sums besides kLoss.
  virtual std::vector<std::string> sum_names() const = 0;
  virtual double denominator(const BatchCounts& counts) const = 0;
  // Whether kLoss is the plain sum of the values. The readout then finds the gradient in forward.
  virtual bool sums_values() const { return false; }

  // Adds one micro-batch to the sums, without waiting for the device. Returns the gradient of kLoss with
  // respect to the values, in fp32, or nothing if sums_values().
  virtual at::Tensor add(const MicroBatch& batch, const ReadoutValues& readout, const WholeBatch& whole,
                         const DeviceSums& sums) const = 0;

  // What to report besides the loss, for a batch or a whole evaluation. `evaluates` says whether the sums are
  // of passes without a gradient.
  virtual Metrics metrics(const Sums& sums, const BatchCounts& counts, bool evaluates) const = 0;
};

}  // namespace upcast
