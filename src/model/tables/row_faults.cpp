#include "src/model/tables/row_faults.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/random.h"
#include "src/model/tables/vocabulary.h"

namespace upcast {
namespace {

// Trained rows lie within a factor of about ten of the median; untrained ones are many orders below it.
constexpr float kNegligible = 0.01F;
// Two rows are near-duplicates ("twins") if their distance is at most this fraction of the row's norm, or of
// spread_of() if that is smaller. SmolLM2's <|im_end|> lies 0.021 from its reserved tokens, and flan-T5's
// nearest real word 0.033 from its own. Quantisation can round twins apart, so it gets a wider limit.
constexpr float kTwins = 0.025F;
constexpr float kQuantisedTwins = 0.1F;

// A sketch is a random projection of a row, by a matrix of signs. It preserves distances to about an eighth.
constexpr int64_t kSketchWidth = 32;
constexpr float kSketchError = 2;
// Locality-sensitive hashing: each of kRounds tries sorts the rows by their cell in a randomly shifted grid
// over half of the sketch's dimensions. Twins share a cell in most tries, and other rows hardly ever do, so
// it is enough to compare each row with kNeighbours neighbours in that order.
constexpr uint64_t kRounds = 8;
constexpr int64_t kNeighbours = 8;

struct Sketches {
  at::Tensor norms;   // [rows]
  at::Tensor values;  // [rows, kSketchWidth]

  float norm(int64_t id) const { return norms.const_data_ptr<float>()[id]; }
  const float* of(int64_t id) const { return values.const_data_ptr<float>() + id * kSketchWidth; }
  float distance(int64_t first, int64_t second) const {
    const float* one = of(first);
    const float* other = of(second);
    float squares = 0;
    for (int64_t i = 0; i < kSketchWidth; ++i) squares += (one[i] - other[i]) * (one[i] - other[i]);
    return std::sqrt(squares);
  }
};

Sketches sketch(const BaseLayout& layout, const WeightRequest& table) {
  const at::Tensor signs = at::empty({table.shape[1], kSketchWidth}, at::kFloat);
  const float size = 1 / std::sqrt(static_cast<float>(kSketchWidth));
  for (int64_t i = 0; i < signs.numel(); ++i)
    signs.mutable_data_ptr<float>()[i] = kernels::random_unit(0, i) < 0.5F ? -size : size;
  Sketches sketches{at::empty({table.shape[0]}, at::kFloat),
                    at::empty({table.shape[0], kSketchWidth}, at::kFloat)};
  for_each_chunk(layout, table, [&](int64_t first, const at::Tensor& rows) {
    sketches.norms.narrow(0, first, rows.size(0)).copy_(rows.norm(2, 1));
    sketches.values.narrow(0, first, rows.size(0)).copy_(rows.mm(signs));
  });
  return sketches;
}

// The median distance of the rows from the table's median row. If all rows share a large common component,
// that is much less than their norm.
float spread_of(const Sketches& sketches) {
  const at::Tensor middle = std::get<0>(sketches.values.nanmedian(0));
  return (sketches.values - middle).norm(2, 1).nanmedian().item<float>();
}

struct Candidate {
  float distance = std::numeric_limits<float>::infinity();  // between the sketches
  int64_t id = -1;
};
using NearestTwo = std::array<Candidate, 2>;

void offer(NearestTwo& nearest, Candidate candidate) {
  if (candidate.id == nearest[0].id || candidate.distance >= nearest[1].distance) return;
  nearest[1] = candidate;
  if (nearest[1].distance < nearest[0].distance) std::swap(nearest[0], nearest[1]);
}

// The two approximate nearest neighbours of each of `ids`, among `ids`. The result is indexed by row id.
std::vector<NearestTwo> nearest_rows(const Sketches& sketches, std::span<const int64_t> ids,
                                     float cell_width) {
  std::vector<NearestTwo> nearest(sketches.norms.size(0));
  std::vector<std::tuple<uint64_t, float, int64_t>> order(ids.size());
  for (uint64_t round = 0; round < kRounds; ++round) {
    const uint64_t first = round * kSketchWidth / kRounds;
    std::ranges::transform(ids, order.begin(), [&](int64_t id) {
      const float* values = sketches.of(id);
      uint64_t cell = 0;
      for (uint64_t i = 1; i <= kSketchWidth / 2; ++i) {
        const float place =
            values[(first + i) % kSketchWidth] / cell_width + kernels::random_unit(round + 1, i);
        cell = kernels::random_bits(cell, std::bit_cast<uint32_t>(std::floor(place)));
      }
      return std::tuple(cell, values[first], id);
    });
    std::ranges::sort(order);
    for (int64_t i = 0; i < std::ssize(order); ++i) {
      const auto& [cell, value, id] = order[i];
      for (int64_t j = std::max<int64_t>(0, i - kNeighbours); j < i; ++j) {
        const auto& [other_cell, other_value, other] = order[j];
        if (other_cell != cell) continue;
        const float distance = sketches.distance(id, other);
        offer(nearest[id], {distance, other});
        offer(nearest[other], {distance, id});
      }
    }
  }
  return nearest;
}

}  // namespace

RowFaults find_row_faults(const BaseLayout& layout, const WeightRequest& table,
                          std::span<const int64_t> wanted, std::span<const int64_t> ignored) {
  const Sketches sketches = sketch(layout, table);
  const float negligible = kNegligible * sketches.norms.nanmedian().item<float>();
  const float spread = std::max(spread_of(sketches), negligible);
  std::vector<int64_t> compared;
  for (int64_t id = 0; id < table.shape[0]; ++id) {
    const float norm = sketches.norm(id);
    if (std::isfinite(norm) && norm > negligible && spread > 0 && !std::ranges::binary_search(ignored, id))
      compared.push_back(id);
  }
  const std::vector<NearestTwo> nearest =
      nearest_rows(sketches, compared, spread / std::sqrt(static_cast<float>(kSketchWidth)));

  const float share = layout.resolve(table).stored->format.quantised() ? kQuantisedTwins : kTwins;
  RowFaults faults;
  for (const int64_t id : wanted) {
    if (id >= table.shape[0]) break;
    if (sketches.norm(id) <= negligible) faults.negligible.push_back(id);
    const float limit = share * std::min(sketches.norm(id), spread);
    const auto twins = std::ranges::count_if(nearest[id], [&](const Candidate& other) {
      return other.id >= 0 && other.distance <= kSketchError * limit &&
             read_rows(layout, table, id, 1).dist(read_rows(layout, table, other.id, 1)).item<float>() <=
                 limit;
    });
    if (twins > 0) (twins == 1 ? faults.paired : faults.spare).push_back(id);
  }
  return faults;
}

}  // namespace upcast
