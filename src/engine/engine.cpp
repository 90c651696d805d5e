#include "src/engine/engine.h"

#include <algorithm>
#include <numeric>

#include "src/data/batch_plan.h"

namespace upcast {

Engine::Engine(Walker& walker) : Engine(walker, walker.model, 0) {}

Engine::Engine(Walker& walker, const Model& own, size_t first_set)
    : walker_(walker), packer_(own.spec(), walker.platform.device(), own.facts().can_share_prompts) {
  for (const AdapterSet& its : own.adapters()) {
    const AdapterSet& set = walker.model.adapter(first_set + its.index);
    (set.is_reference ? reference_ : sets_.emplace_back()) = &set;
  }
}

PackedBatch Engine::pack(const TokenStore& store, std::span<const int64_t> examples,
                         std::span<const int64_t> completions) const {
  PackedBatch batch{.counts = {.examples = std::ssize(examples),
                               .tokens = sum_of(examples, store.token_counts()),
                               .supervised = sum_of(examples, store.supervised_counts())},
                    .examples = {examples.begin(), examples.end()}};
  std::vector<int32_t> lengths;
  for (size_t place = 0; place < examples.size(); ++place) {
    batch.counts.rejected += store.rejected_tokens(examples[place]);
    lengths.push_back(static_cast<int32_t>(
        completions.empty() ? store.computed_tokens(examples[place], walker_.model.facts().can_share_prompts)
                            : store.mismatched_tokens(examples[place], completions[place])));
  }
  ExampleIndices places(examples.size());
  std::iota(places.begin(), places.end(), 0);

  const std::vector<ExampleIndices> shares = deal_to_ranks(places, lengths, platform().job.size());
  const MemoryPlan& plan = walker_.plan;
  std::vector<Round> mine;
  for (int rank = 0; rank < platform().job.size(); ++rank) {
    std::vector<Round> rounds = cut_rounds(shares[rank], lengths, plan.micro_batch_tokens, plan.round_tokens,
                                           plan.round_micro_batches);
    batch.rounds.resize(std::max(batch.rounds.size(), rounds.size()));
    batch.most_micro_batches.resize(batch.rounds.size());
    for (size_t round = 0; round < rounds.size(); ++round)
      batch.most_micro_batches[round] = std::max(batch.most_micro_batches[round], rounds[round].size());
    if (rank == platform().job.rank()) mine = std::move(rounds);
  }

  for (size_t round = 0; round < mine.size(); ++round) {
    for (const ExampleIndices& micro_batch : mine[round]) {
      std::deque<Example> held;
      std::vector<ExampleView> views;
      for (const int64_t place : micro_batch) {
        const int64_t index = examples[place];
        const Example& example = held.emplace_back(
            completions.empty() ? store.example(index) : store.mismatched(index, completions[place]));
        views.push_back(
            {index, example.ids, example.labels, example.prompt, example.chosen, place, example.label});
      }
      batch.rounds[round].push_back(packer_.pack(views));
    }
  }
  return batch;
}

WalkResult Engine::run(std::span<const Task> tasks, const Walk& walk,
                       const std::function<void()>& meanwhile) {
  WalkRequest request{tasks, walk, meanwhile, should_stop, should_save};
  share_walk && !walk.probe ? share_walk(request) : walker_.run(std::array{&request});
  gathered_bytes_ += request.result.gathered_bytes;
  return std::move(request.result);
}

}  // namespace upcast
