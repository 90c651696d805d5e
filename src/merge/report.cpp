#include "src/merge/report.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "src/base/codecs/format.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr int kFormatVersion = 1;
constexpr double kPoorShare = 0.9;  // of the delta, or of the gain in loss
constexpr double kLostShare = 0.5;  // of one tensor's delta
constexpr double kLoudNoise = 0.05;
constexpr size_t kTensorsShown = 8;

bool has_delta(const TensorReport& tensor) {
  return tensor.sums.delta_squares > 0;
}

std::optional<double> gain_kept(const std::optional<MergeLosses>& losses) {
  return losses ? losses->gain_kept() : std::nullopt;
}

Json figures(const MergeSums& sums) {
  return {{"delta_kept", sums.delta_squares > 0 ? Json(sums.kept()) : Json()},
          {"noise", sums.noise()},
          {"delta_size", sums.delta_size()},
          {"clamped", sums.clamped},
          {"values", sums.values}};
}

void print_row(std::string_view name, size_t width, std::string_view format, std::string_view rounding,
               const MergeSums& sums) {
  info("  {:<{}}  {:<8}  {:<14}  {:>7.3f}%  {:>7}  {:>7.3f}%  {:>7}", name, width, format, rounding,
       100 * sums.delta_size(), sums.delta_squares > 0 ? fmt::format("{:.1f}%", 100 * sums.kept()) : "-",
       100 * sums.noise(), sums.clamped);
}

// The tensors that fared worst, and the total.
void print_table(const MergeReport& report) {
  std::vector<TensorReport> shown = report.tensors;
  std::ranges::stable_sort(shown, std::greater(), [](const TensorReport& tensor) {
    return std::tuple(tensor.sums.clamped, std::abs(tensor.sums.kept() - 1), tensor.sums.noise());
  });
  shown.resize(std::min(shown.size(), kTensorsShown));
  const std::string total = fmt::format("all {} tensors", report.tensors.size());
  size_t width = total.size();
  for (const TensorReport& tensor : shown) width = std::max(width, tensor.name.size());
  info("  {:<{}}  {:<8}  {:<14}  {:>8}  {:>7}  {:>8}  {:>7}", "tensor", width, "format", "rounding", "delta",
       "kept", "noise", "clamped");
  for (const TensorReport& tensor : shown)
    print_row(tensor.name, width, tensor.format, tensor.rounding, tensor.sums);
  if (shown.size() < report.tensors.size()) info("  ... the others are in {}", kMergeReportFile);
  print_row(total, width, "", "", report.overall());
}

}  // namespace

std::optional<double> MergeLosses::gain_kept() const {
  if (!(adapted < base)) return std::nullopt;
  return (base - merged) / (base - adapted);
}

bool MergeLosses::lost_the_gain() const {
  constexpr double kClearGain = 0.02;  // of the base's loss. A share of a smaller one is mostly noise
  return base - adapted > kClearGain * base && *gain_kept() < kPoorShare;
}

MergeSums& MergeSums::operator+=(const MergeSums& other) {
  values += other.values;
  clamped += other.clamped;
  base_squares += other.base_squares;
  delta_squares += other.delta_squares;
  error_squares += other.error_squares;
  error_along_delta += other.error_along_delta;
  return *this;
}

double MergeSums::kept() const {
  return delta_squares > 0 ? 1 + error_along_delta / delta_squares : 1;
}

double MergeSums::noise() const {
  const double across = error_squares - (kept() - 1) * error_along_delta;
  return base_squares > 0 ? std::sqrt(std::max(across, 0.0) / base_squares) : 0;
}

double MergeSums::delta_size() const {
  return base_squares > 0 ? std::sqrt(delta_squares / base_squares) : 0;
}

MergeSums MergeReport::overall() const {
  MergeSums sums;
  for (const TensorReport& tensor : tensors) sums += tensor.sums;
  return sums;
}

bool MergeReport::clamping_lost_the_delta() const {
  const MergeSums sums = overall();
  return sums.clamped > 0 && sums.kept() < kPoorShare;
}

std::string MergeReport::wider_dtype() const {
  const bool narrow = std::ranges::any_of(
      tensors, [](const TensorReport& tensor) { return WeightFormat::named(tensor.format).quantised(); });
  return narrow ? "bf16" : "fp32";
}

std::vector<std::string> MergeReport::warnings() const {
  const std::string wider = "merge.dtype=" + wider_dtype();
  const std::string remedy =
      settings.rounding == MergeRounding::nearest ? "merge.rounding=auto or " + wider : wider;
  const MergeSums sums = overall();
  const auto lost = std::ranges::count_if(tensors, [](const TensorReport& tensor) {
    return has_delta(tensor) && tensor.sums.kept() < kLostShare;
  });

  std::vector<std::string> found;
  if (sums.kept() < kPoorShare) {
    found.push_back(
        fmt::format("Rounding kept only {:.1f}% of the adapter's delta. Use {}.", 100 * sums.kept(), remedy));
  } else if (lost > 0) {
    found.push_back(
        fmt::format("Rounding lost over half of the delta in {} of the tensors. Use {}.", lost, remedy));
  }
  if (sums.clamped > 0) {
    found.push_back(
        fmt::format("Values beyond the format's range were clamped: {}. Use {}.", sums.clamped, wider));
  }
  const std::optional<double> gain = gain_kept(losses);
  if (gain && *gain < kPoorShare && sums.error_squares > 0) {
    found.push_back(fmt::format("The merged model keeps only {:.1f}% of the adapter's gain in loss. Use {}.",
                                100 * *gain, remedy));
  } else if (!gain && sums.noise() > std::max(kLoudNoise, sums.delta_size())) {
    found.push_back(
        fmt::format("Rounding added noise of {:.1f}% of the weights, more than the adapter's delta. Use {}, "
                    "or set data.eval to measure its effect.",
                    100 * sums.noise(), wider));
  }
  if (gain && *gain < kPoorShare && settings.base == MergeBase::original) {
    found.emplace_back(
        "merge.base=original adds the adapter to other weights than it was trained against. Try "
        "merge.base=trained.");
  }
  return found;
}

Json MergeReport::json() const {
  Json report = {{"format_version", kFormatVersion},
                 {"step", step ? Json(*step) : Json()},
                 {"dtype", settings.dtype == Storage::automatic ? "source" : choice_name(settings.dtype)},
                 {"base", choice_name(settings.base)},
                 {"rounding", choice_name(settings.rounding)},
                 {"overall", figures(overall())}};
  if (losses) {
    const std::optional<double> gain = gain_kept(losses);
    report["losses"] = {{"base", losses->base},
                        {"adapted", losses->adapted},
                        {"merged", losses->merged},
                        {"gain_kept", gain ? Json(*gain) : Json()}};
  }
  report["warnings"] = warnings();
  report["copied_tensors"] = copied_tensors;
  Json& entries = report["tensors"] = Json::array();
  for (const TensorReport& tensor : tensors) {
    entries.push_back({{"name", tensor.name}, {"format", tensor.format}, {"rounding", tensor.rounding}});
    entries.back().update(figures(tensor.sums));
  }
  return report;
}

void print_merge_report(const MergeReport& report) {
  const std::optional<MergeLosses>& losses = report.losses;
  info("Merged {}into {}: {} tensors rounded, {} copied. Delta and noise are relative to the weights.",
       report.step ? fmt::format("step {} ", *report.step) : "", report.settings.output.string(),
       report.tensors.size(), report.copied_tensors);
  if (!report.tensors.empty()) print_table(report);
  if (losses) {
    const std::optional<double> gain = gain_kept(losses);
    info("Evaluation loss: base {:.4f}, base + adapter {:.4f}, merged {:.4f}{}", losses->base,
         losses->adapted, losses->merged, gain ? fmt::format(" ({:.1f}% of the gain)", 100 * *gain) : "");
  }
  for (const std::string& warning : report.warnings()) warn("{}", warning);
}

}  // namespace upcast
