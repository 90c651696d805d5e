#include "src/data/batching.h"

#include <algorithm>
#include <numeric>

#include "src/config/sources.h"
#include "src/data/store_summary.h"
#include "src/support/error.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

int64_t sum(std::span<const int32_t> counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

int64_t mean_length(const TokenStore& store) {
  return kernels::divide_up(sum(store.token_counts()), store.size());
}

double epochs_at(const Cursor& cursor, int64_t examples) {
  return static_cast<double>(cursor.epoch) +
         static_cast<double>(cursor.offset) / static_cast<double>(examples);
}

struct Length {
  int64_t steps = 0;
  double epochs = 0;
};

// Under train.max_steps, later epochs are taken to have as many steps as the second, since a run that only a
// time limit ends may have too many to count.
Length length_of(const Config& config, const TokenStore& train, const Position& start) {
  const BatchPlan plan({train.size(), example_order(config), start, mixture_of(config, source_sizes(train))},
                       batch_size(config), train.token_counts());
  const auto epochs_after = [&](int64_t step) {
    return epochs_at(plan.position_after(step).data, train.size());
  };
  const int64_t steps =
      config.train.max_steps ? *config.train.max_steps : plan.last_step(config.train.epochs);
  const auto epoch = static_cast<double>(start.data.epoch);
  if (!config.train.max_steps || steps <= plan.last_step(epoch + 1)) return {steps, epochs_after(steps)};
  const int64_t first = plan.last_step(epoch + 1);
  const auto [epochs, rest] = std::div(steps - first, plan.last_step(epoch + 2) - first);
  return {steps, static_cast<double>(epochs) + epochs_after(first + rest)};
}

}  // namespace

BatchSize batch_size(const Config& config) {
  const TrainConfig& train = config.train;
  return {train.global_batch_tokens.value_or(train.global_batch_size), train.global_batch_tokens.has_value(),
          !shares_of(config.data.train).empty()};
}

std::string_view batch_key(const Config& config) {
  return config.train.global_batch_tokens ? "train.global_batch_tokens" : "train.global_batch_size";
}

int64_t usual_examples(const Config& config, const TokenStore& train) {
  const auto [most, in_tokens, repeats] = batch_size(config);
  return std::clamp<int64_t>(in_tokens ? most / mean_length(train) : most, 1, train.size());
}

Order example_order(const Config& config) {
  return {config.data.shuffle, static_cast<uint64_t>(config.train.seed)};
}

std::vector<int64_t> source_sizes(const TokenStore& store) {
  std::vector<int64_t> sizes(store.sources().size());
  for (size_t source = 0; source < sizes.size(); ++source) sizes[source] = store.size_of(source);
  return sizes;
}

std::vector<SourceShare> mixture_of(const Config& config, std::span<const int64_t> sizes) {
  const std::vector<double> shares = shares_of(config.data.train);
  std::vector<SourceShare> mixture(std::min(shares.size(), sizes.size()));
  for (size_t source = 0; source < mixture.size(); ++source)
    mixture[source] = {sizes[source], shares[source]};
  return mixture;
}

std::vector<double> repeats_per_epoch(const Config& config, const TokenStore& train) {
  std::vector<double> repeats;
  for (const auto& [examples, share] : mixture_of(config, source_sizes(train)))
    repeats.push_back(share * static_cast<double>(train.size()) / static_cast<double>(examples));
  repeats.resize(train.sources().size(), 1);
  return repeats;
}

void check_batch_tokens(const Config& config, const TokenStore& train) {
  if (!config.train.global_batch_tokens) return;
  // The updates are counted by going through every epoch.
  constexpr double kMostEpochs = 1e5;
  constexpr double kMostExamples = 1e9;
  const double epochs = config.train.epochs;
  if (!config.train.max_steps &&
      (epochs > kMostEpochs || epochs * static_cast<double>(train.size()) > kMostExamples)) {
    throw InputError(
        "train.epochs is {:g}, of {} examples. Under train.global_batch_tokens the limits are {:g} epochs, "
        "and "
        "{:g} examples in all. Set train.max_steps instead.",
        epochs, grouped(train.size()), kMostEpochs, kMostExamples);
  }
  const int64_t two = 2 * mean_length(train);
  if (config.objective.loss_type.front() == LossType::kto && *config.train.global_batch_tokens < two) {
    throw InputError(
        "train.global_batch_tokens is {}, and must be {} or more, which is two examples of the mean length: "
        "KTO "
        "pairs each prompt with another example's completion.",
        *config.train.global_batch_tokens, two);
  }
}

std::optional<std::string> oversize_remark(const Config& config, const TokenStore& train) {
  const std::optional<int64_t> most = config.train.global_batch_tokens;
  const std::span<const int32_t> counts = train.token_counts();
  const auto is_over = [&](int32_t tokens) { return most && tokens > *most; };
  const auto first = std::ranges::find_if(counts, is_over);
  if (first == counts.end()) return std::nullopt;
  return fmt::format(
      "{} of {} examples are longer than train.global_batch_tokens, {}, and each is an update by itself "
      "(first at "
      "{})",
      grouped(std::ranges::count_if(counts, is_over)), grouped(train.size()), *most,
      printable_line(train.origin(first - counts.begin())));
}

std::vector<std::string> describe_batches(const Config& config, const TokenStore& train,
                                          const Position& start) {
  const auto [steps, epochs] = length_of(config, train, start);
  const BatchSize size = batch_size(config);
  std::vector lines = {fmt::format("The run is {} update(s) of up to {} {}, in {:.3g} epoch(s)",
                                   grouped(steps), grouped(size.most), size.in_tokens ? "tokens" : "examples",
                                   epochs)};
  if (train.sources().size() == 1) return lines;

  const std::vector<double> repeats = repeats_per_epoch(config, train);
  std::vector<int64_t> tokens;
  double epoch_tokens = 0;
  size_t width = std::string_view("source").size();
  for (size_t source = 0; source < repeats.size(); ++source) {
    tokens.push_back(sum(train.token_counts().subspan(train.first_of(source), train.size_of(source))));
    epoch_tokens += repeats[source] * static_cast<double>(tokens.back());
    width = std::max(width, printable_line(train.sources()[source].name).size());
  }
  const auto add_row = [&](const auto&... cells) {
    lines.push_back(fmt::format("  {1:<{0}}  {2:>11}  {3:>14}  {4:>11}  {5:>9}  {6:>7}", width, cells...));
  };
  add_row("source", "examples", "tokens", "of examples", "of tokens", "repeats");
  for (size_t source = 0; source < repeats.size(); ++source) {
    const auto share = [&](int64_t count, double whole) {
      return fmt::format("{:.3g}%", 100 * repeats[source] * static_cast<double>(count) / whole);
    };
    const double earlier = source < start.sources.size()
                               ? epochs_at(start.sources[source], train.size_of(source))
                               : epochs_at(start.data, train.size());
    add_row(
        printable_line(train.sources()[source].name), grouped(train.size_of(source)), grouped(tokens[source]),
        share(train.size_of(source), static_cast<double>(train.size())), share(tokens[source], epoch_tokens),
        fmt::format("{:.2f}", earlier + repeats[source] * (epochs - epochs_at(start.data, train.size()))));
  }
  return lines;
}

}  // namespace upcast
