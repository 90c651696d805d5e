// Runs an objective on batches of one store, with what that needs besides the batch's own walk: the reference
// model's log-probabilities, and a survey of the batch.
//
// The reference model goes through the stages beside the tasks, so it costs no gather. It sees each example
// once: its values are kept, here and in checkpoints.
#pragma once

#include "src/checkpoint/checkpoint_writer.h"
#include "src/data/batch_plan.h"
#include "src/engine/engine.h"

namespace upcast {

class TaskRunner {
 public:
  // With an `order` it is for training, and otherwise for evaluation. Under Survey::mismatched, a prompt
  // takes the completion of the example before it in first_epoch(). Later epochs keep those partners, so that
  // their reference values serve again.
  TaskRunner(const StoreRef& store, const Objective& objective, BatchSize batch_size,
             std::optional<Order> order = {});

  const TokenStore& store() const { return store_; }
  const Objective& objective() const { return objective_; }
  BatchSize batch_size() const { return batch_size_; }
  // Batches that take each example once. For evaluation, none holds examples of two sources.
  std::vector<ExampleIndices> first_epoch() const;

  // Collective. Engine::run(), for tasks on one batch of the store. It sets their `reference` and `surveyed`,
  // so that they can be replayed. `updated` is for the NaN report.
  WalkResult run(Engine& engine, std::span<Task> tasks, const Walk& walk, bool updated,
                 const std::function<void()>& meanwhile = {});

  // The kept values, if the objective has any. `model` is a hash of all that decides the reference model's
  // results. It is part of their name, so values of another model or other data are never restored.
  std::optional<SavedTensor> saved(const std::string& model) const;
  void restore(const Checkpoint& checkpoint, const std::string& model);

 private:
  // `kept` is some columns of `kept_`.
  WalkResult run_with_reference(Engine& engine, std::span<Task> tasks, const at::Tensor& kept,
                                const Walk& walk, const std::function<void()>& meanwhile) const;
  void survey(Engine& engine, std::span<Task> tasks, const Walk& walk, bool updated) const;
  at::Tensor kept_for_batches() const { return kept_.narrow(1, 0, store_.has_pairs() ? 2 : 1); }

  TokenStore store_;
  const Objective& objective_;
  BatchSize batch_size_;
  std::optional<Order> order_;
  ExampleIndices partners_;
  std::string fingerprint_;  // of the examples and their partners
  // fp32 [examples, 2], on the host: a pair's answers, or an example's own and its mismatched one.
  at::Tensor kept_;
};

}  // namespace upcast
