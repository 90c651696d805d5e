#include "src/engine/workload.h"

#include <algorithm>
#include <numeric>

namespace upcast {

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

}  // namespace upcast
