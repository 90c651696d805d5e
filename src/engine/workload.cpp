#include "src/engine/workload.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace upcast {

Workload Workload::with(const Workload& other) const {
  return {std::max(longest_example, other.longest_example), std::max(rank_tokens, other.rank_tokens),
          training || other.training, has_pairs || other.has_pairs, /*is_sweep=*/true};
}

Workload workload_of(std::span<const TokenStore* const> stores, BatchSize batch_size, int ranks,
                     bool training, bool shares_prompts) {
  Workload workload{.training = training};
  for (const TokenStore* store : stores) {
    workload.has_pairs |= store->has_pairs();
    const auto tokens_of = [&](int64_t index) { return store->computed_tokens(index, shares_prompts); };
    const auto lengths = std::views::iota(int64_t{0}, store->size()) | std::views::transform(tokens_of);
    std::vector<int64_t> longest(std::min(batch_size.most, store->size()));
    std::ranges::partial_sort_copy(lengths, longest, std::greater());
    if (batch_size.repeats) std::ranges::fill(longest, int64_t{longest.front()});
    int64_t tokens = std::accumulate(longest.begin(), longest.end(), int64_t{0});
    if (batch_size.in_tokens) {
      // A batch counts a pair's prompt once, even where it is computed twice.
      const int64_t most = batch_size.most * (store->has_pairs() && !shares_prompts ? 2 : 1);
      tokens = std::clamp(most, longest.front(), tokens);
    }
    workload.longest_example = std::max<int64_t>(workload.longest_example, longest.front());
    // Dealing leaves no rank more than one example above the mean.
    workload.rank_tokens = std::max(workload.rank_tokens, std::min(tokens, tokens / ranks + longest.front()));
  }
  return workload;
}

}  // namespace upcast
