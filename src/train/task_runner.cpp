#include "src/train/task_runner.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "src/engine/nan_report.h"
#include "src/objective/answers.h"
#include "src/pass/transfer.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

constexpr float kUnknown = 1;  // no log-probability is positive

Task measuring(const Engine& engine, const PackedBatch& batch, const AdapterSet* adapter, int64_t answers) {
  return {.batch = &batch,
          .adapter = adapter,
          .objective = &log_probabilities(),
          .notes = at::empty({batch.counts.examples, answers},
                             at::TensorOptions(engine.platform().device()).dtype(at::kFloat))};
}

}  // namespace

TaskRunner::TaskRunner(const StoreRef& store, const Objective& objective, BatchSize batch_size,
                       std::optional<Order> order)
    : store_(store), objective_(objective), batch_size_(batch_size), order_(order) {
  if (objective.needs().reference) kept_ = at::full({store_.size(), 2}, kUnknown, at::kFloat);
  if (objective.needs().survey == Survey::mismatched) {
    partners_.resize(store_.size());
    const std::vector<ExampleIndices> batches = first_epoch();
    for (int64_t before = batches.back().back(); const ExampleIndices& batch : batches) {
      // In TRL, a short last batch may pair an example with itself. In tokens, any long example might.
      if (batch.size() > 1 || !batch_size.in_tokens) before = batch.back();
      for (const int64_t example : batch) partners_[example] = std::exchange(before, example);
    }
  }
  fingerprint_ = Hasher().add(store.fingerprint()).add_bytes(std::as_bytes(std::span(partners_))).hex();
}

std::vector<ExampleIndices> TaskRunner::first_epoch() const {
  std::vector<ExampleIndices> batches;
  const auto add = [&](int64_t first, int64_t count) {
    const BatchPlan plan({count, order_.value_or(Order())}, batch_size_,
                         store_.token_counts().subspan(first, count));
    for (int64_t step = 1, last = plan.last_step(1); step <= last; ++step) {
      for (int64_t& example : batches.emplace_back(plan.batch(step))) example += first;
    }
  };
  if (order_) {
    add(0, store_.size());
    return batches;
  }
  for (size_t source = 0; source < store_.sources().size(); ++source)
    add(store_.first_of(source), store_.size_of(source));
  return batches;
}

WalkResult TaskRunner::run(Engine& engine, std::span<Task> tasks, const Walk& walk, bool updated,
                           const std::function<void()>& meanwhile) {
  if (objective_.needs().survey != Survey::none) survey(engine, tasks, walk, updated);
  if (!objective_.needs().reference) return engine.run(tasks, walk, meanwhile);
  return run_with_reference(engine, tasks, kept_for_batches(), walk, meanwhile);
}

WalkResult TaskRunner::run_with_reference(Engine& engine, std::span<Task> tasks, const at::Tensor& kept,
                                          const Walk& walk, const std::function<void()>& meanwhile) const {
  const PackedBatch& batch = *tasks.front().batch;
  const at::Tensor examples = at::tensor(batch.examples);
  if (const at::Tensor known = kept.index_select(0, examples); !known.eq(kUnknown).any().item<bool>()) {
    for (Task& task : tasks) task.reference = to_device(engine.platform().device(), known);
    return engine.run(tasks, walk, meanwhile);
  }

  // Tasks go through each visit in their order, so the reference's notes are there when the others read them.
  TORCH_CHECK(engine.reference() != nullptr, "the model was built without a reference");
  std::vector all = {measuring(engine, batch, engine.reference(), kept.size(1))};
  for (Task& task : tasks) {
    task.reference = all.front().notes;
    all.push_back(task);
  }
  WalkResult result = engine.run(all, walk, meanwhile);
  if (!std::isfinite(result.tasks.front().loss)) {
    report_failure(engine, store_, all.front(), {.activity = walk.activity + ", in the reference model,"},
                   /*updated=*/false);
  }
  kept.index_copy_(0, examples, result.tasks.front().notes.to(at::kFloat));
  result.tasks.erase(result.tasks.begin());
  return result;
}

void TaskRunner::survey(Engine& engine, std::span<Task> tasks, const Walk& walk, bool updated) const {
  const PackedBatch& own = *tasks.front().batch;
  std::optional<PackedBatch> mismatched;
  if (!partners_.empty()) {
    ExampleIndices completions;
    for (const int64_t example : own.examples) completions.push_back(partners_[example]);
    mismatched = engine.pack(store_, own.examples, completions);
  }
  const at::Tensor kept = mismatched ? kept_.narrow(1, 1, 1) : kept_for_batches();
  std::vector<Task> measured;
  for (const Task& task : tasks) {
    measured.push_back(measuring(engine, mismatched ? *mismatched : own, task.adapter, kept.size(1)));
    measured.back().dropout_key = task.dropout_key;
  }

  const WalkResult result = run_with_reference(engine, measured, kept, walk, {});
  const at::Tensor reference = kept.index_select(0, at::tensor(own.examples)).to(at::kDouble);
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (!std::isfinite(result.tasks[i].loss)) report_failure(engine, store_, measured[i], walk, updated);
    tasks[i].surveyed =
        to_device(engine.platform().device(), objective_.survey(result.tasks[i].notes, reference));
  }
}

std::optional<SavedTensor> TaskRunner::saved(const std::string& model) const {
  if (!kept_.defined()) return std::nullopt;
  return SavedTensor{std::string(kReferenceValuesGroup) + Hasher().add(model).add(fingerprint_).hex(), kept_};
}

void TaskRunner::restore(const Checkpoint& checkpoint, const std::string& model) {
  const std::optional<SavedTensor> own = saved(model);
  if (own && checkpoint.find(own->name) != nullptr) kept_.copy_(checkpoint.read(own->name));
}

}  // namespace upcast
