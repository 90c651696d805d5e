#include "src/model/tables/vocabulary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace upcast {
namespace {

// The noise added to the mean row, in units of the table's standard deviation. It makes fresh rows differ
// from each other, and keeps their norm from being negligible when the mean itself is near zero.
constexpr double kFreshNoise = 0.05;

struct RowDistribution {
  at::Tensor mean;
  double deviation = 0;
};

RowDistribution trained_rows(const BaseLayout& layout, const WeightRequest& table,
                             std::span<const int64_t> fresh) {
  const at::Tensor sum = at::zeros({table.shape[1]}, at::kDouble);
  double squares = 0;
  auto count = static_cast<double>(table.shape[0]);
  for_each_chunk(layout, table, [&](int64_t first, const at::Tensor& rows) {
    for (auto id = std::ranges::lower_bound(fresh, first); id != fresh.end() && *id < first + rows.size(0);
         ++id) {
      rows[*id - first].zero_();
      --count;
    }
    sum.add_(rows.sum(0, false, at::kDouble));
    squares += rows.square().sum(at::kDouble).item<double>();
  });
  const at::Tensor mean = sum / count;
  const double variance =
      squares / count / static_cast<double>(table.shape[1]) - mean.square().mean().item<double>();
  return {mean.to(at::kFloat), std::sqrt(std::max(variance, 0.0))};
}

}  // namespace

at::Tensor read_rows(const BaseLayout& layout, WeightRequest table, int64_t first, int64_t count) {
  table.first_row = first;
  table.row_count = count;
  return layout.read(table);
}

void for_each_chunk(const BaseLayout& layout, const WeightRequest& table,
                    const std::function<void(int64_t first, const at::Tensor& rows)>& visit) {
  const int64_t step = std::max<int64_t>(1, (int64_t{1} << 20) / table.shape[1]);
  for (int64_t first = 0; first < table.shape[0]; first += step) {
    visit(first, read_rows(layout, table, first, std::min(step, table.shape[0] - first)));
  }
}

at::Tensor same_to_16_bits(const at::Tensor& copy, const at::Tensor& stored) {
  constexpr double kRounding = 1.0 / 128;
  constexpr double kSubnormal = 1e-7;
  return copy.to(at::kFloat).isclose(stored, kRounding, kSubnormal);
}

std::vector<int64_t> changed_rows(const BaseLayout& layout, const WeightRequest& table,
                                  const at::Tensor& copy) {
  std::vector<int64_t> ids;
  for_each_chunk(layout, table, [&](int64_t first, const at::Tensor& rows) {
    const at::Tensor theirs = copy.slice(0, first, first + rows.size(0));
    const at::Tensor same = same_to_16_bits(theirs, rows.narrow(0, 0, theirs.size(0))).all(1);
    for (int64_t row = 0; row < same.size(0); ++row) {
      if (!same.const_data_ptr<bool>()[row]) ids.push_back(first + row);
    }
  });
  for (int64_t id = table.shape[0]; id < copy.size(0); ++id) ids.push_back(id);
  return ids;
}

Initialiser table_rows(const BaseLayout& layout, WeightRequest table, Vocabulary vocabulary, bool is_head,
                       std::vector<int64_t> ids) {
  return [&layout, table = std::move(table), vocabulary = std::move(vocabulary), is_head,
          ids = std::move(ids)](const at::Tensor& values, const at::Generator& random) {
    if (ids.empty()) values.copy_(read_rows(layout, table, 0, vocabulary.rows));
    const auto copy = vocabulary.copies.find(table.name);
    const RowStarts& starts = is_head ? vocabulary.head_starts : vocabulary.embedding_starts;
    std::optional<RowDistribution> trained;
    for (int64_t row = 0; row < values.size(0); ++row) {
      const int64_t id = ids.empty() ? row : ids[row];
      const bool kept = std::ranges::binary_search(vocabulary.kept, id);
      if (const auto own = starts.find(id); own != starts.end()) {
        values[row].copy_(own->second);
      } else if (kept && copy != vocabulary.copies.end() && id < copy->second.size(0)) {
        values[row].copy_(copy->second[id]);
      } else if (std::ranges::binary_search(vocabulary.fresh, id) && !(kept && id < table.shape[0])) {
        if (!trained) trained = trained_rows(layout, table, vocabulary.fresh);
        values[row].normal_(0, kFreshNoise * trained->deviation, random).add_(trained->mean);
      } else if (!ids.empty()) {
        values[row].copy_(read_rows(layout, table, id, 1)[0]);
      }
    }
  };
}

}  // namespace upcast
