#include "src/merge/rounding.h"

#include "kernels/random.h"
#include "src/base/codecs/codec.h"

namespace upcast {
namespace {

// How far from whole `auto` lets the nearest rounding leave the delta. Unbiased rounding doubles the variance
// of the error, which matters in 8 and 4 bits only.
constexpr double kWideTolerance = 0.02;
constexpr double kNarrowTolerance = 0.05;

struct Measured {
  MergeSums sums;
  double along_variance = 0;  // of error_along_delta, were the errors independent
};

Measured measure(const RoundingTask& task, const kernels::Matrix& matrix) {
  const std::optional<Grid> grid =
      task.format.dtype == at::kFloat ? std::nullopt : std::optional(Grid(task.format));
  const float limit = grid && !task.format.has_scales() ? grid->largest() : INFINITY;
  const Blocks blocks(task.format, matrix.rows, matrix.cols);
  const std::vector<float> scales = block_scales(matrix);
  const float* values = task.values.const_data_ptr<float>();
  const float* delta = task.delta.defined() ? task.delta.const_data_ptr<float>() : nullptr;

  std::vector<Measured> chunks(divide_up(task.values.numel(), kChunkValues));
  for_chunks(task.values.numel(), [&](int64_t chunk, int64_t first, int64_t last) {
    std::vector<Grid::Code> codes(grid ? last - first : 0);
    if (grid) load_codes(matrix, first, codes);
    Measured part{{.values = last - first}};
    blocks.for_runs_between(first, last, [&](int64_t block, int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        const float written = grid ? grid->value(codes[n - first]) * scales[block] : values[n];
        const double change = delta != nullptr ? delta[n] : 0;
        const double error = static_cast<double>(written) - values[n];
        part.sums.clamped += std::abs(values[n]) > limit ? 1 : 0;
        if (!std::isfinite(error)) continue;
        part.sums.base_squares += (values[n] - change) * (values[n] - change);
        part.sums.delta_squares += change * change;
        part.sums.error_squares += error * error;
        part.sums.error_along_delta += error * change;
        part.along_variance += error * change * error * change;
      }
    });
    chunks[chunk] = part;
  });
  Measured total;
  for (const Measured& chunk : chunks) {
    total.sums += chunk.sums;
    total.along_variance += chunk.along_variance;
  }
  return total;
}

bool loses_delta(const Measured& nearest, const WeightFormat& format) {
  const MergeSums& sums = nearest.sums;
  if (std::abs(sums.kept() - 1) <= (format.quantised() ? kNarrowTolerance : kWideTolerance)) return false;
  // A base that lay on the grid cannot end further from its place than the delta moved it. One that did not
  // dithers the delta by itself, and a share away from 1 may then be chance.
  const bool on_grid = sums.error_squares <= 1.01 * sums.delta_squares;
  return on_grid || std::abs(sums.error_along_delta) > 3 * std::sqrt(nearest.along_variance);
}

kernels::Matrix round_to_nearest(const RoundingTask& task) {
  if (!task.format.has_scales()) return kernels::Matrix::dense(task.round_plain({task.format.dtype}));
  const auto rows = [&](int64_t first, int64_t count) { return task.values.narrow(0, first, count); };
  return quantise(task.format, task.values.size(0), task.values.size(1), rows, task.scale_rule);
}

// Whether clamping the block at `reach` would lose much of its delta.
bool worth_growing(const RoundingTask& task, const Blocks& blocks, int64_t block, float reach) {
  const float* values = task.values.const_data_ptr<float>();
  const float* delta = task.delta.const_data_ptr<float>();
  double lost = 0;
  double whole = 0;
  blocks.for_runs_of(block, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      lost += std::max(std::abs(values[n]) - reach, 0.0F) * std::abs(delta[n]);
      whole += delta[n] * delta[n];
    }
  });
  return lost > 0.05 * whole;
}

// A matrix without codes, with the scales of `start`, grown where values would pass their end.
kernels::Matrix grow_scales(const RoundingTask& task, const kernels::Matrix& start) {
  kernels::Matrix matrix = new_matrix(task.format, start.rows, start.cols);
  const Grid grid(task.format);
  const Blocks blocks(task.format, start.rows, start.cols);
  const std::vector<float> scales = block_scales(start);
  std::vector<float> wanted = block_maxima(task.format, task.values);
  for (int64_t block = 0; block < blocks.count(); ++block) {
    const bool passes = wanted[block] > std::abs(scales[block]) * grid.largest() * (1 + 0x1p-22F);
    if (!passes) wanted[block] = 0;
  }
  const auto worth_noise = [&](int64_t block) {
    return worth_growing(task, blocks, block, std::abs(scales[block]) * grid.largest());
  };
  task.format.scaled_codec().grow_scales(matrix, start, std::move(wanted), worth_noise, task.scale_rule);
  return matrix;
}

// A value between two codes. Taking `with` rather than `against` adds `worth` to the sum of value x delta
// over the matrix, and must happen with probability share / worth.
struct Undecided {
  Grid::Code* code = nullptr;
  Grid::Code against = 0;
  Grid::Code with = 0;
  double worth = 0;
  double share = 0;

  void settle(bool move) const { *code = move ? with : against; }
};

// Deville and Tillé's pivotal method. Share passes from one value to the other until one is settled, in the
// direction that leaves both expectations as they were. So each value is unbiased, as in stochastic rounding,
// while the sum, which is the part of the delta kept, never changes. Returns the one that is still open.
Undecided pivot(Undecided a, Undecided b, double chance) {
  const double to_a = std::min(a.worth - a.share, b.share);
  const double to_b = std::min(b.worth - b.share, a.share);
  if (chance * (to_a + to_b) >= to_b) std::swap(a, b);
  const double total = a.share + b.share;
  if (total >= a.worth) {
    a.settle(true);
    b.share = total - a.worth;
    return b;
  }
  b.settle(false);
  a.share = total;
  return a;
}

// Values at the ends of the grid cannot follow the delta outwards. Returns by what share of it the others
// must go further, so that the matrix as a whole keeps all of it.
float make_up_for_clamping(const RoundingTask& task, const Blocks& blocks, const std::vector<float>& scales) {
  constexpr double kMost = 0.5;
  const Grid grid(task.format);
  const float least = grid.value(grid.nearest(-2 * grid.largest()));
  const float* values = task.values.const_data_ptr<float>();
  const float* delta = task.delta.const_data_ptr<float>();
  double lost = 0;
  double free = 0;
  blocks.for_runs_between(0, task.values.numel(), [&](int64_t block, int64_t begin, int64_t end) {
    const auto [low, high] = std::minmax({least * scales[block], grid.largest() * scales[block]});
    for (int64_t n = begin; n < end; ++n) {
      const double beyond = values[n] - std::clamp(values[n], low, high);
      lost += beyond * delta[n];
      free += beyond == 0 ? delta[n] * delta[n] : 0;
    }
  });
  return free > 0 ? static_cast<float>(std::clamp(lost / free, 0.0, kMost)) : 0;
}

void round_without_bias(const RoundingTask& task, const kernels::Matrix& matrix, bool feedback) {
  const Grid grid(task.format);
  const Blocks blocks(task.format, matrix.rows, matrix.cols);
  const std::vector<float> scales = block_scales(matrix);
  const float* values = task.values.const_data_ptr<float>();
  const float* delta = task.delta.const_data_ptr<float>();
  const float further =
      feedback && task.format.codec().traits.keeps_scales ? make_up_for_clamping(task, blocks, scales) : 0;
  for_chunks(task.values.numel(), [&](int64_t chunk, int64_t first, int64_t last) {
    std::vector<Grid::Code> codes(last - first);
    Undecided open;
    blocks.for_runs_between(first, last, [&](int64_t block, int64_t begin, int64_t end) {
      const float scale = scales[block];
      for (int64_t n = begin; n < end; ++n) {
        const float wanted = values[n] + further * delta[n];
        const auto [below, above] = grid.around(scale == 0 ? 0 : wanted / scale);
        // From the values as a reader decodes them, so that one which has not moved stays for certain.
        const float low = grid.value(below) * scale;
        const float gap = grid.value(above) * scale - low;
        const double up = gap == 0 ? 0 : (wanted - low) / gap;
        const double worth = static_cast<double>(gap) * delta[n];
        const double chance = kernels::random_unit(task.key, n);
        Grid::Code* code = &codes[n - first];
        if (!feedback || worth == 0 || !(up > 0 && up < 1)) {
          *code = chance < up ? above : below;
          continue;
        }
        const Undecided next = worth > 0 ? Undecided{code, below, above, worth, worth * up}
                                         : Undecided{code, above, below, -worth, -worth * (1 - up)};
        open = open.code == nullptr ? next : pivot(open, next, chance);
      }
    });
    if (open.code != nullptr) open.settle(kernels::random_unit(~task.key, chunk) * open.worth < open.share);
    store_codes(matrix, first, codes);
  });
}

Rounded round_unbiased(const RoundingTask& task, bool feedback) {
  kernels::Matrix matrix;
  if (!task.format.has_scales() && !feedback) {
    matrix = kernels::Matrix::dense(task.round_plain({task.format.dtype, task.key}));
  } else {
    matrix = task.format.has_scales() ? grow_scales(task, task.base ? *task.base : round_to_nearest(task))
                                      : new_matrix(task.format, task.values.size(0), task.values.size(1));
    round_without_bias(task, matrix, feedback);
  }
  return {matrix, measure(task, matrix).sums, feedback ? "error_feedback" : "stochastic"};
}

}  // namespace

Rounded round_merged(const RoundingTask& task, MergeRounding rounding) {
  // Without a delta there is nothing to keep, and the nearest value has the least error.
  if (!task.delta.defined() || task.format.dtype == at::kFloat) rounding = MergeRounding::nearest;
  if (rounding == MergeRounding::stochastic) return round_unbiased(task, false);

  Rounded nearest{.matrix = round_to_nearest(task), .rounding = "nearest"};
  const Measured measured = measure(task, nearest.matrix);
  nearest.sums = measured.sums;
  if (rounding == MergeRounding::nearest) return nearest;
  if (loses_delta(measured, task.format)) {
    nearest = {};
    return round_unbiased(task, true);
  }
  if (!task.base) return nearest;
  // Fresh scales move every value off the grid. If the base's were far from them, its own do better.
  Rounded unbiased = round_unbiased(task, true);
  return unbiased.sums.error_squares < nearest.sums.error_squares ? unbiased : nearest;
}

}  // namespace upcast
