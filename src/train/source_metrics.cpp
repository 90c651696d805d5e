#include "src/train/source_metrics.h"

namespace upcast {

Metrics source_metrics(const TokenStore& store, const Objective& objective, std::span<const int64_t> examples,
                       const at::Tensor& losses) {
  std::vector<BatchCounts> counts(store.sources().size());
  std::vector<double> sums(counts.size());
  for (const double* loss = losses.const_data_ptr<double>(); const int64_t example : examples) {
    const size_t source = store.source_of(example);
    counts[source] =
        counts[source] + BatchCounts{.examples = 1, .supervised = store.supervised_counts()[example]};
    sums[source] += *loss++;
  }
  Metrics metrics;
  for (size_t source = 0; source < counts.size(); ++source) {
    const std::string& name = store.sources()[source].name;
    metrics.emplace_back("examples/" + name, counts[source].examples);
    if (const double count = objective.denominator(counts[source]); count > 0)
      metrics.emplace_back("loss/" + name, sums[source] / count);
  }
  return metrics;
}

}  // namespace upcast
