// What a merge kept of the adapter: merge_report.json, and its summary on the terminal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "src/config/config.h"
#include "src/support/json.h"

namespace upcast {

// Sums over values. With b the base, d the delta and m the merged value as written, the error is m - b - d.
struct MergeSums {
  int64_t values = 0;
  int64_t clamped = 0;
  double base_squares = 0;
  double delta_squares = 0;
  double error_squares = 0;
  double error_along_delta = 0;  // of error x d

  MergeSums& operator+=(const MergeSums& other);
  double kept() const;        // <m - b, d> / <d, d>; 1 without a delta
  double noise() const;       // the size of the error that is not along d, relative to b
  double delta_size() const;  // of d, relative to b
};

struct TensorReport {
  std::string name;
  std::string format;
  std::string rounding;  // nearest, stochastic or error_feedback; mixed if its experts or slices differ
  MergeSums sums;
};

struct MergeLosses {
  double base = 0;
  double adapted = 0;  // base + adapter
  double merged = 0;

  // The share of the adapter's improvement that the merged model has, if there is an improvement.
  std::optional<double> gain_kept() const;
  // Whether the adapter made a clear improvement, and the merge has lost a tenth of it.
  bool lost_the_gain() const;
};

struct MergeReport {
  MergeConfig settings;
  std::optional<int64_t> step;
  std::vector<TensorReport> tensors;  // those that were rounded anew
  int64_t copied_tensors = 0;
  std::optional<MergeLosses> losses;

  MergeSums overall() const;
  bool clamping_lost_the_delta() const;  // a tenth of it or more
  std::string wider_dtype() const;       // the merge.dtype to use if this one loses too much
  std::vector<std::string> warnings() const;
  Json json() const;
};

inline constexpr const char* kMergeReportFile = "merge_report.json";

// The summary and the warnings, on the terminal.
void print_merge_report(const MergeReport& report);

}  // namespace upcast
