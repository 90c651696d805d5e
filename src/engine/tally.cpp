#include "src/engine/tally.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "src/engine/replicas.h"

namespace upcast {
namespace {

// Sums of squares in fp64 serve as both the check for inf and NaN and the norm. A rank's own are checked too,
// before the all-reduce. Those of the summed gradients are taken for each of the parameters' regions.
enum Figure : int64_t { kOwnSquares, kCommonSquares, kDividedSquares, kFirstSum };

std::vector<std::string> sum_names_of(const Task& task) {
  std::vector<std::string> names = task.objective->sum_names();
  names.emplace_back(kLoss);
  return names;
}

int64_t counters_of(const Model& model, const Task& task) {
  return task.trains() ? model.facts().counters() : 0;
}

int64_t notes_of(const Task& task) {
  return task.notes.defined() ? task.notes.numel() : 0;
}

}  // namespace

int64_t Tally::figures_for(const Model& model, const Task& task) {
  return kFirstSum + std::ssize(sum_names_of(task)) + notes_of(task) + counters_of(model, task);
}

Tally::Tally(const Platform& platform, dist::Mesh& mesh, const Model& model, const Task& task,
             at::Tensor figures)
    : platform_(platform),
      mesh_(mesh),
      model_(model),
      task_(task),
      sum_names_(sum_names_of(task)),
      figures_(std::move(figures)) {
  if (const int64_t count = counters_of(model, task); count > 0)
    counters_ = at::zeros({count}, figures_.options().dtype(at::kFloat));
  if (task.notes.defined()) task.notes.zero_();
  if (!task.trains()) return;
  task.adapter->parameters.gradients().zero_();
  unreduced_ = task.adapter->parameters.size();
}

TaskOutputs Tally::outputs() {
  TaskOutputs outputs{.sums = {sum_names_, figures_.narrow(0, kFirstSum, std::ssize(sum_names_))},
                      .counters = counters_};
  if (!task_.trains()) return outputs;
  outputs.gradients_complete = [this](int64_t offset) {
    constexpr int64_t kBucket = int64_t{1} << 21;
    if (unreduced_ - offset >= kBucket) reduce_from(offset);
  };
  return outputs;
}

void Tally::reduce_from(int64_t offset) {
  const Parameters& parameters = task_.adapter->parameters;
  const auto places = parameters.places(offset, std::exchange(unreduced_, offset));
  for (const Parameters::Region region : {Parameters::kCommon, Parameters::kDivided}) {
    const std::optional<dist::Range>& place = places.at(region);
    if (!place || replica_count(mesh_, region) == 1) continue;
    const at::Tensor bucket = parameters.gradients().narrow(0, place->first, place->size);
    figures_[kOwnSquares].add_(platform_.kernels->sum_of_squares(bucket)[0]);
    pending_.push_back(replicas_of(mesh_, region).all_reduce(bucket));
  }
}

void Tally::finish() {
  if (task_.notes.defined()) {
    platform_.world->all_reduce(task_.notes)->wait();
    figures_.narrow(0, kFirstSum + std::ssize(sum_names_), notes_of(task_)).copy_(task_.notes.flatten());
  }
  if (!task_.trains()) return;
  reduce_from(0);
  for (const auto& pending : pending_) pending->wait();
  const Parameters& parameters = task_.adapter->parameters;
  for (int64_t figure = kCommonSquares; const auto& [first, size] : parameters.regions()) {
    if (size > 0)
      figures_[figure].copy_(
          platform_.kernels->sum_of_squares(parameters.gradients().narrow(0, first, size))[0]);
    ++figure;
  }
  if (!counters_.defined()) return;
  platform_.world->all_reduce(counters_)->wait();
  figures_.slice(0, -counters_.numel()).copy_(counters_);
}

std::span<const double> Tally::rank_figures(std::span<const double> figures) const {
  return figures.first(kFirstSum + sum_names_.size());
}

TaskResult Tally::result(std::span<const double> figures,
                         std::span<const std::span<const double>> of_ranks) const {
  TaskResult result;
  if (task_.notes.defined()) {
    const double* first = &figures[rank_figures(figures).size()];
    result.notes = at::tensor(at::ArrayRef(first, notes_of(task_))).view(task_.notes.sizes());
  }
  for (const std::span<const double> of_rank : of_ranks) {
    for (size_t i = 0; i < sum_names_.size(); ++i) result.sums[sum_names_[i]] += of_rank[kFirstSum + i];
    result.gradients_finite &=
        std::isfinite(of_rank[kOwnSquares] + of_rank[kCommonSquares] + of_rank[kDividedSquares]);
  }
  double squares = of_ranks.front()[kCommonSquares];
  for (const int rank : mesh_.shape().group(dist::Axis::expert, 0))
    squares += of_ranks[rank][kDividedSquares];
  result.gradient_norm = std::sqrt(squares);
  result.loss = result.sums.at(kLoss) / task_.denominator();
  result.metrics = task_.objective->metrics(result.sums, task_.batch->counts, /*evaluates=*/!task_.trains());
  if (counters_.defined())
    std::ranges::move(model_.facts().metrics(figures.last(counters_.numel())),
                      std::back_inserter(result.metrics));
  return result;
}

}  // namespace upcast
