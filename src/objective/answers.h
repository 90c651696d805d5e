// The base of the objectives whose loss is a function of whole answers: of their summed log-probabilities, or
// their scores. It sums the readout's rows by answer, and spreads the gradient over them again.
#pragma once

#include "src/objective/dual.h"
#include "src/objective/objective.h"

namespace upcast {

// Of a micro-batch. Each tensor is fp64, with an entry for each example.
struct Answers {
  // Log-probabilities: the negated sums of the readout's values.
  Dual prompt;  // zero unless its tokens are supervised
  Dual chosen;  // or the only answer
  Dual rejected;
  at::Tensor chosen_tokens;
  at::Tensor rejected_tokens;
  at::Tensor labels;  // Example::label
  at::Tensor places;  // int64
  const WholeBatch& whole;

  at::Tensor reference(int64_t answer) const { return column(whole.reference, answer); }
  at::Tensor surveyed(int64_t index) const { return column(whole.surveyed, index); }
  // Each example's term of the cross-entropy of the prompts and the chosen answers. The terms' mean is that
  // over the tokens of the whole batch.
  Dual chosen_cross_entropy() const;

 private:
  at::Tensor column(const at::Tensor& of_batch, int64_t index) const;
};

// Its loss and metrics are means over the examples.
class AnswerObjective : public Objective {
 public:
  // `figures` names what terms() gives besides the loss.
  explicit AnswerObjective(std::vector<std::string> figures) : figures_(std::move(figures)) {}

  std::vector<std::string> sum_names() const final;
  double denominator(const BatchCounts& counts) const final { return static_cast<double>(counts.examples); }
  at::Tensor add(const MicroBatch& batch, const ReadoutValues& readout, const WholeBatch& whole,
                 const DeviceSums& sums) const final;
  Metrics metrics(const Sums& sums, const BatchCounts& counts, bool evaluates) const override;

 protected:
  struct Terms {
    Dual loss;
    std::vector<at::Tensor> figures;
    at::Tensor notes;  // if defined, for WholeBatch::notes in place of the losses
  };
  virtual Terms terms(const Answers& answers) const = 0;

  // The figures of a pair that TRL reports, followed by `others`. `chosen` and `rejected` are
  // log-probabilities, and the rewards are what the loss compares.
  static std::vector<std::string> pair_figures(std::initializer_list<const char*> others);
  static std::vector<at::Tensor> pair_figures(const at::Tensor& chosen_reward,
                                              const at::Tensor& rejected_reward, const at::Tensor& chosen,
                                              const at::Tensor& rejected,
                                              std::initializer_list<at::Tensor> others = {});
  // token_accuracy, if the readout has predicted tokens.
  static Metrics token_accuracy(const Sums& sums);

 private:
  std::vector<std::string> figures_;
};

// Writes each answer's log-probability in WholeBatch::notes, which has a column for each answer. Its loss is
// only good for telling whether they are finite.
const Objective& log_probabilities();

}  // namespace upcast
