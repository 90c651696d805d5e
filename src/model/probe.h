// Finds the first tensor that is not finite, while a failed batch is replayed. It waits for the device at
// every operation, so healthy steps run without one.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "src/pass/pass.h"

namespace upcast {

enum class TensorKind { activation, gradient, base_weight, trainable };

struct Finding {
  std::string tensor;  // the module or weight, and the operation
  TensorKind kind = TensorKind::activation;
  bool is_nan = false;             // otherwise infinite
  std::optional<int64_t> example;  // in the token store
  // How many stages had been visited, and then how often tokens had changed ranks. Comparable between ranks.
  std::pair<int64_t, int64_t> visit;
  std::vector<std::pair<std::string, double>> before;  // the largest magnitudes of the tensors just before
};

// It only records, because every rank must finish the replay's collectives.
class Probe {
 public:
  // Checking a frozen weight takes an fp32 copy of it, which is worth its memory only to explain a failure.
  explicit Probe(bool checks_weights) : checks_weights_(checks_weights) {}

  bool checks_weights() const { return checks_weights_; }
  void next_stage() { visit_ = {visit_.first + 1, 0}; }
  void next_exchange() { ++visit_.second; }
  // The tensor splits evenly over `rows`, along its leading dimensions.
  void check(const std::string& name, TensorKind kind, const at::Tensor& tensor, const Rows& rows);

  const std::optional<Finding>& finding() const { return finding_; }

 private:
  bool checks_weights_;
  std::pair<int64_t, int64_t> visit_;
  std::deque<std::pair<std::string, double>> recent_;
  std::optional<Finding> finding_;
};

}  // namespace upcast
