// Classification: the mean cross-entropy of the examples' labels under the score head.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <array>

#include "src/objective/objectives.h"
#include "src/objective/parts.h"
#include "src/pass/transfer.h"

namespace upcast {
namespace {

// With more classes than this, a figure for each would swamp the metrics.
constexpr size_t kMostListedClasses = 32;

// What is counted for each class.
constexpr std::array kCounts = {"right/", "actual/", "predicted/"};

class Classify : public Objective {
 public:
  explicit Classify(std::vector<std::string> labels) : labels_(std::move(labels)) {}

  std::vector<std::string> sum_names() const override {
    std::vector<std::string> names;
    for (const char* count : kCounts) {
      for (const std::string& label : labels_) names.push_back(count + label);
    }
    return names;
  }
  double denominator(const BatchCounts& counts) const override {
    return static_cast<double>(counts.examples);
  }

  at::Tensor add(const MicroBatch& batch, const ReadoutValues& readout, const WholeBatch& whole,
                 const DeviceSums& sums) const override {
    std::vector<int64_t> own;
    own.reserve(batch.examples.size());
    for (const PackedExample& example : batch.examples) own.push_back(static_cast<int64_t>(example.label));
    const at::Tensor labels = to_device(readout.values.device(), own).unsqueeze(1);
    const at::Tensor log_probabilities = readout.values.log_softmax(1, at::kDouble);
    const at::Tensor of_labels = log_probabilities.gather(1, labels);
    sums.at(kLoss).sub_(of_labels.sum());
    if (whole.notes.defined()) write_notes(batch, of_labels.neg(), whole.notes);

    const at::Tensor classes = at::arange(std::ssize(labels_), labels.options());
    const at::Tensor actual = classes == labels;
    const at::Tensor predicted = classes == readout.values.argmax(1, /*keepdim=*/true);
    const at::Tensor counts = at::stack({actual.logical_and(predicted), actual, predicted}).sum(1).flatten();
    sums.from(kCounts[0] + labels_.front(), counts.numel()).add_(counts);
    return (log_probabilities.exp() - actual.to(at::kDouble)).to(at::kFloat);
  }

  // The macro F1 is over the classes that occur or are predicted, as in scikit-learn.
  Metrics metrics(const Sums& sums, const BatchCounts& counts, bool evaluates) const override {
    double right = 0;
    double f1_sum = 0;
    Metrics by_class;
    for (const std::string& label : labels_) {
      const auto count = [&](size_t which) { return sums.at(kCounts.at(which) + label); };
      right += count(0);
      if (count(1) + count(2) > 0)
        f1_sum += by_class.emplace_back("f1/" + label, 2 * count(0) / (count(1) + count(2))).second;
    }
    Metrics metrics = {{kAccuracy, right / denominator(counts)}};
    if (!evaluates) return metrics;
    metrics.emplace_back("f1", f1_sum / static_cast<double>(by_class.size()));
    if (labels_.size() <= kMostListedClasses) std::ranges::move(by_class, std::back_inserter(metrics));
    return metrics;
  }

 private:
  std::vector<std::string> labels_;
};

}  // namespace

std::unique_ptr<Objective> make_classify(std::vector<std::string> labels) {
  return std::make_unique<Classify>(std::move(labels));
}

}  // namespace upcast
