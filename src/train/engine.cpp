#include "src/train/engine.h"

#include <ATen/ops/zeros.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace upcast {
namespace {

// The places of a batch's sums in the one tensor that is copied to the host. Experts' loads follow.
enum Figure : int64_t { kLoss, kCorrect, kEnds, kCorrectEnds, kOwnSquares, kSummedSquares, kFigures };

struct RankReport {
  std::array<double, kFigures> figures;
  int64_t peak_memory_bytes;
  int64_t stop_requested;
  int64_t save_requested;
};

// Sums the gradients over the ranks from the last to the first, a bucket at a time, while backward goes on.
class GradientReducer {
 public:
  GradientReducer(const Platform& platform, const at::Tensor& gradients, const at::Tensor& figures)
      : platform_(platform), gradients_(gradients), figures_(figures), end_(gradients.numel()) {}

  void done_from(int64_t offset) {
    constexpr int64_t kBucket = int64_t{1} << 21;
    if (end_ - offset >= kBucket) reduce_from(offset);
  }

  void finish() {
    reduce_from(0);
    for (const auto& pending : pending_) pending->wait();
    figures_[kSummedSquares].copy_(platform_.kernels->sum_of_squares(gradients_)[0]);
  }

 private:
  void reduce_from(int64_t offset) {
    const at::Tensor bucket = gradients_.slice(0, offset, std::exchange(end_, offset));
    if (platform_.world->size() == 1 || bucket.numel() == 0) return;
    figures_[kOwnSquares].add_(platform_.kernels->sum_of_squares(bucket)[0]);
    pending_.push_back(platform_.world->all_reduce(bucket));
  }

  const Platform& platform_;
  const at::Tensor& gradients_;
  const at::Tensor& figures_;
  int64_t end_;
  std::vector<std::unique_ptr<dist::Pending>> pending_;
};

int64_t sum_of(std::span<const int64_t> examples, std::span<const int32_t> counts) {
  return std::accumulate(examples.begin(), examples.end(), int64_t{0},
                         [&](int64_t sum, int64_t example) { return sum + counts[example]; });
}

using Round = std::vector<ExampleIndices>;

std::vector<Round> cut_rounds(const ExampleIndices& share, std::span<const int32_t> counts,
                              const MemoryPlan& plan) {
  std::vector<Round> rounds;
  int64_t tokens = 0;
  for (ExampleIndices& micro_batch : cut_micro_batches(share, counts, plan.micro_batch_tokens)) {
    const int64_t size = sum_of(micro_batch, counts);
    if (rounds.empty() || tokens + size > plan.round_tokens) {
      rounds.emplace_back();
      tokens = 0;
    }
    rounds.back().push_back(std::move(micro_batch));
    tokens += size;
  }
  return rounds;
}

// By default glibc gives each large tensor back to the system, and every update faults its pages in again.
void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

FrozenBase load_base(const Platform& platform, const BaseLayout& layout, dist::Communicator& group) {
  const dist::Job::LongWork patience(platform.job, "loading the base");
  return {layout, group, platform.device(), *platform.kernels};
}

}  // namespace

Hardware hardware_of(const Platform& platform) {
  return {platform.device().type(), platform.compute, platform.job.size(), platform.node_size,
          platform.info.memory_bytes};
}

Workload workload_of(std::span<const TokenStore* const> stores, int64_t batch_size, int ranks,
                     bool training) {
  Workload workload{.training = training};
  for (const TokenStore* store : stores) {
    std::vector<int32_t> longest(std::min(batch_size, store->size()));
    std::ranges::partial_sort_copy(store->token_counts(), longest, std::greater());
    const int64_t tokens = std::accumulate(longest.begin(), longest.end(), int64_t{0});
    workload.longest_example = std::max<int64_t>(workload.longest_example, longest.front());
    // Dealing leaves no rank more than one example above the mean.
    workload.rank_tokens = std::max(workload.rank_tokens, std::min(tokens, tokens / ranks + longest.front()));
  }
  return workload;
}

Engine::Engine(const Platform& platform, const Model& model, const MemoryPlan& plan)
    : platform_(platform),
      model_(model),
      plan_(plan),
      mesh_(platform.job, platform.device(), *platform.world, {platform.job.size(), plan.shard_size}),
      layout_(layout_in_memory(model, plan.spare, platform.compute)),
      base_(load_base(platform, layout_, mesh_.group(dist::Axis::shard))),
      driver_(platform, model, base_, plan),
      packer_(model.spec(), platform.device()) {
  if (platform.device().is_cpu()) keep_freed_memory();
  platform.job.barrier();
}

StagedBatch Engine::stage(const TokenStore& store, std::span<const int64_t> examples) const {
  StagedBatch batch{.tokens = sum_of(examples, store.token_counts()),
                    .supervised = sum_of(examples, store.supervised_counts())};
  const std::vector<ExampleIndices> shares =
      deal_to_ranks(examples, store.token_counts(), platform_.job.size());
  std::vector<Round> mine;
  for (int rank = 0; rank < platform_.job.size(); ++rank) {
    std::vector<Round> rounds = cut_rounds(shares[rank], store.token_counts(), plan_);
    batch.rounds.resize(std::max(batch.rounds.size(), rounds.size()));
    if (rank == platform_.job.rank()) mine = std::move(rounds);
  }

  for (size_t round = 0; round < mine.size(); ++round) {
    for (const ExampleIndices& indices : mine[round]) {
      std::deque<Example> held;
      std::vector<ExampleView> views;
      for (const int64_t index : indices) {
        const Example& example = held.emplace_back(store.example(index));
        views.push_back({index, example.ids, example.labels});
      }
      batch.rounds[round].push_back(packer_.pack(views));
    }
  }
  return batch;
}

BatchResult Engine::run(const StagedBatch& batch, Walk walk, const std::function<void()>& meanwhile) {
  const at::Tensor& gradients = model_.parameters().gradients();
  const bool training = walk.gradient_scale.has_value();
  const int64_t layers = training ? model_.expert_layers() : 0;
  const at::Tensor figures =
      at::zeros({kFigures + layers * model_.spec().experts()}, gradients.options().dtype(at::kDouble));
  if (layers > 0) walk.expert_load = at::zeros({layers, model_.spec().experts()}, gradients.options());
  if (training) {
    gradients.zero_();
  } else {
    walk.counts = figures.slice(0, kCorrect, kCorrectEnds + 1);
  }

  GradientReducer reducer(platform_, gradients, figures);
  for (const std::vector<MicroBatch>& round : batch.rounds) {
    if (&round == &batch.rounds.back())
      walk.gradients_done = [&](int64_t offset) { reducer.done_from(offset); };
    driver_.run(round, walk, figures[kLoss]);
  }
  platform_.job.set_activity(walk.activity + ", summing over the ranks");
  const Trace::Span span(walk.trace, "sum over the ranks");
  if (training) reducer.finish();
  if (layers > 0) {
    platform_.world->all_reduce(walk.expert_load)->wait();
    figures.slice(0, kFigures).copy_(walk.expert_load.flatten());
  }
  if (meanwhile) meanwhile();

  // Waiting through the communicator notices a failed collective, which a plain copy would wait on for ever.
  const at::Tensor on_host = to_host(figures);
  platform_.world->synchronize();
  RankReport report{.peak_memory_bytes = dist::peak_memory_bytes(platform_.device()),
                    .stop_requested = should_stop && should_stop(),
                    .save_requested = should_save && should_save()};
  std::copy_n(on_host.const_data_ptr<double>(), kFigures, report.figures.begin());

  BatchResult result;
  if (layers > 0) result.expert_load = on_host.slice(0, kFigures).view({layers, -1});
  for (const std::string& bytes :
       platform_.job.all_gather({reinterpret_cast<const char*>(&report), sizeof report})) {
    std::memcpy(&report, bytes.data(), sizeof report);
    result.loss += report.figures[kLoss];
    result.correct += std::llround(report.figures[kCorrect]);
    result.ends += std::llround(report.figures[kEnds]);
    result.correct_ends += std::llround(report.figures[kCorrectEnds]);
    result.gradient_norm = std::sqrt(report.figures[kSummedSquares]);
    result.gradients_finite &= std::isfinite(report.figures[kOwnSquares] + report.figures[kSummedSquares]);
    result.stop_requested |= report.stop_requested != 0;
    result.save_requested |= report.save_requested != 0;
    result.peak_memory_bytes = std::max(result.peak_memory_bytes, report.peak_memory_bytes);
  }
  return result;
}

}  // namespace upcast
