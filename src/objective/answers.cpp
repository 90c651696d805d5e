#include "src/objective/answers.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include "src/objective/objectives.h"
#include "src/objective/parts.h"
#include "src/objective/sft.h"
#include "src/pass/transfer.h"

namespace upcast {
namespace {

constexpr int64_t kParts = Parts::kCount;
constexpr int64_t kChosen = 1;
constexpr const char* kCorrect = "correct tokens";
constexpr const char* kPredicted = "predicted tokens";

Answers answers_of(const MicroBatch& batch, const at::Tensor& log_probabilities, const WholeBatch& whole) {
  // For each example: its facts, and then the slopes of its three inputs with respect to themselves.
  enum Column : int64_t { kChosenTokens, kRejectedTokens, kLabel, kPlace, kSlopes };
  std::vector<double> table;
  for (const auto& [place, label, rows] : batch.examples) {
    table.insert(table.end(), {static_cast<double>(rows[1]), static_cast<double>(rows[2]), label,
                               static_cast<double>(place), 0, 0, 1, 0, 0});
  }
  const at::Tensor columns =
      to_device(log_probabilities.device(), at::tensor(table)).view({std::ssize(batch.examples), -1}).t();
  const auto input = [&](int64_t part) {
    return Dual{log_probabilities[part], columns.narrow(0, kSlopes + 2 - part, kParts)};
  };
  return {input(0),
          input(1),
          input(2),
          columns[kChosenTokens],
          columns[kRejectedTokens],
          columns[kLabel],
          columns[kPlace].to(at::kLong),
          whole};
}

class LogProbabilities : public AnswerObjective {
 public:
  LogProbabilities() : AnswerObjective({}) {}

 private:
  Terms terms(const Answers& answers) const override {
    return {.loss = -(answers.chosen + answers.rejected),
            .notes = at::stack({answers.chosen.value, answers.rejected.value}, 1)};
  }
};

}  // namespace

at::Tensor Answers::column(const at::Tensor& of_batch, int64_t index) const {
  if (!of_batch.defined()) return at::zeros_like(labels);
  return of_batch.select(1, index).index_select(0, places).to(at::kDouble);
}

Dual Answers::chosen_cross_entropy() const {
  const BatchCounts& counts = whole.counts;
  const auto tokens = static_cast<double>(counts.supervised - counts.rejected);
  return -static_cast<double>(counts.examples) / tokens * (prompt + chosen);
}

std::vector<std::string> AnswerObjective::sum_names() const {
  std::vector<std::string> names = {kCorrect, kPredicted};
  names.insert(names.end(), figures_.begin(), figures_.end());
  return names;
}

at::Tensor AnswerObjective::add(const MicroBatch& batch, const ReadoutValues& readout,
                                const WholeBatch& whole, const DeviceSums& sums) const {
  const Parts parts(batch, readout.values.device());
  // The reference's sums are kept in fp32. With the same rounding here, an unchanged model's rewards are
  // zero.
  const at::Tensor log_probabilities = parts.sums(readout.values).neg().to(at::kFloat).to(at::kDouble);
  const Answers answers = answers_of(batch, log_probabilities, whole);
  const Terms found = terms(answers);

  sums.at(kLoss).add_(found.loss.value.sum());
  if (whole.notes.defined())
    write_notes(batch, found.notes.defined() ? found.notes : found.loss.value, whole.notes);
  if (!figures_.empty())
    sums.from(figures_.front(), std::ssize(figures_)).add_(at::stack(found.figures).sum(1));
  if (readout.predicted.defined()) {
    sums.at(kCorrect).add_(parts.sums(readout.predicted)[kChosen].sum());
    sums.at(kPredicted).add_(answers.chosen_tokens.sum());
  }
  return found.loss.slope.t().neg().to(at::kFloat).flatten().index_select(0, parts.of_row).unsqueeze(1);
}

Metrics AnswerObjective::metrics(const Sums& sums, const BatchCounts& counts, bool /*evaluates*/) const {
  Metrics metrics;
  for (const std::string& name : figures_) metrics.emplace_back(name, sums.at(name) / denominator(counts));
  std::ranges::move(token_accuracy(sums), std::back_inserter(metrics));
  return metrics;
}

Metrics AnswerObjective::token_accuracy(const Sums& sums) {
  if (sums.at(kPredicted) == 0) return {};
  return {{kTokenAccuracy, sums.at(kCorrect) / sums.at(kPredicted)}};
}

std::vector<std::string> AnswerObjective::pair_figures(std::initializer_list<const char*> others) {
  std::vector<std::string> names = {"rewards/chosen",    "rewards/rejected", "rewards/margins",
                                    kPreferenceAccuracy, "logps/chosen",     "logps/rejected"};
  names.insert(names.end(), others.begin(), others.end());
  return names;
}

std::vector<at::Tensor> AnswerObjective::pair_figures(const at::Tensor& chosen_reward,
                                                      const at::Tensor& rejected_reward,
                                                      const at::Tensor& chosen, const at::Tensor& rejected,
                                                      std::initializer_list<at::Tensor> others) {
  const at::Tensor margin = chosen_reward - rejected_reward;
  std::vector figures = {chosen_reward, rejected_reward, margin, (margin > 0).to(at::kDouble),
                         chosen,        rejected};
  figures.insert(figures.end(), others);
  return figures;
}

const Objective& log_probabilities() {
  static const LogProbabilities kObjective;
  return kObjective;
}

}  // namespace upcast
