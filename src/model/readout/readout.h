// A readout turns the decoder's last hidden states into values, such as each target's negative
// log-likelihood, and takes the gradient of those values back. What the values are worth is the objective's
// business.
#pragma once

#include <memory>
#include <vector>

#include "src/model/stage.h"

namespace upcast {

struct ReadoutRequest {
  enum class Gradient {
    none,
    // Of `scale` times the sum of the values. That is known beforehand, so a readout may find it in forward.
    of_sum,
    // Of `scale` times the sum of the values under the weights that Reading::backward is given.
    weighted,
  };
  Gradient gradient = Gradient::none;
  float scale = 1;
};

// Both have a row for each of MicroBatch::supervised.
struct ReadoutValues {
  at::Tensor values;     // fp32 [rows, values a row]
  at::Tensor predicted;  // bool [rows]: whether the target has the largest logit. Only without a gradient
};

// One micro-batch's way through a readout.
class Reading {
 public:
  virtual ~Reading() = default;
  // Called for each of Readout::units() in turn, while that unit is gathered.
  virtual void forward(const StagePass& pass, size_t visit) = 0;

  // These follow the last forward(), while its unit is still there.
  virtual ReadoutValues values() const = 0;
  // Adds to the gradients of the readout's parameters, and returns that of its input. `weights` is shaped
  // like the values, and undefined for Gradient::of_sum, under which forward() may have done this work
  // already.
  virtual at::Tensor backward(const StagePass& pass, const at::Tensor& weights) = 0;
};

class Readout {
 public:
  virtual ~Readout() = default;
  // The unit of frozen weights for each visit, or -1 for a visit that needs none.
  virtual std::vector<int> units() const = 0;
  // `input` is [rows, width], in the activation dtype.
  virtual std::unique_ptr<Reading> start(const at::Tensor& input, const ReadoutRequest& request) const = 0;
  // The most that a reading of that many rows holds at once, besides a few rows of its input's width each.
  virtual int64_t scratch_bytes(const StagePass& pass, int64_t rows) const = 0;
};

}  // namespace upcast
