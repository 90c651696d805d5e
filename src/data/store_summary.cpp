#include "src/data/store_summary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "kernels/arithmetic.h"
#include "src/data/cache.h"
#include "src/support/error.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

struct Outcome {
  const char* name;   // in facts.json
  const char* words;  // {0} is the length limit, and {1} that of a plain text
  bool loses_tokens = true;
};

constexpr std::array kOutcomes = {
    Outcome{"truncated", "truncated to {0}"},
    Outcome{"split", "split into windows of {1}", false},
    Outcome{"dropped_overlong", "dropped for passing {0}"},
    Outcome{"dropped_answer_cut", "dropped because {0} cuts off the whole answer"},
    Outcome{"dropped_unsupervised", "dropped for having no answer to learn"},
    Outcome{"dropped_evaluation", "dropped for being evaluation data too"},
    Outcome{"dropped_marked", "dropped for being marked as not to be learned"},
    Outcome{"unknown_characters", "with characters that the tokenizer lacks, whose labels are masked"},
    Outcome{"unknown_kept", "with characters that the tokenizer lacks"},
    Outcome{"dropped_no_prompt", "dropped for having no prompt before the answers"},
    Outcome{"dropped_unlabelled", "dropped for having no label"},
    Outcome{"identical", "kept although chosen and rejected are identical", false},
    Outcome{"identical_cut", "kept although {0} makes chosen and rejected identical", false},
    Outcome{"dropped_empty", "dropped for being empty"},
    Outcome{"kept_unsupervised", "kept although no label counts in the loss", false},
};

std::string count_in(const Json& facts, const char* name) {
  return grouped(facts.at(name).get<int64_t>());
}

std::string listed(std::vector<std::string> items) {
  constexpr size_t kMostItems = 30;
  const size_t more = items.size() - std::min(items.size(), kMostItems);
  items.resize(items.size() - more);
  return fmt::format("{}{}", fmt::join(items, ", "),
                     more ? fmt::format(" and {} more", grouped(static_cast<int64_t>(more))) : "");
}

// KTO's authors advise that the desirable examples weigh from 1 to 4/3 times as much as the others, in all.
std::optional<std::string> kto_balance(double undesirable, double desirable,
                                       const ObjectiveConfig& objective) {
  if (desirable == 0 || undesirable == 0)
    return fmt::format("every example is {}, and KTO is meant to see both kinds",
                       desirable == 0 ? "undesirable" : "desirable");
  const double even = undesirable * objective.undesirable_weight / desirable;
  const double ratio = objective.desirable_weight / even;
  constexpr double kSlack = 0.01;  // for a weight that was rounded, as it is below
  if (desirable == undesirable || (ratio >= 1 - kSlack && ratio <= 4.0 / 3 + kSlack)) return std::nullopt;
  const double other = desirable * objective.desirable_weight / undesirable;
  return fmt::format(
      "the desirable examples weigh {:.3g} times as much as the undesirable ones, and KTO is meant for 1 to "
      "1.33. Set objective.desirable_weight between {:.3g} and {:.3g}, or else objective.undesirable_weight "
      "between {:.3g} and {:.3g}",
      ratio, even, even * 4 / 3, other * 3 / 4, other);
}

}  // namespace

StoreSummary::StoreSummary(const std::filesystem::path& entry, std::vector<std::string> files)
    : entry_(entry), files_(std::move(files)), facts_(read_entry_facts(entry)) {}

StoreSummary::StoreSummary(const SourceStore& store) : StoreSummary(store.path.parent_path(), store.files) {}

SourceStore StoreSummary::require_store(std::string_view key, bool held_out) const {
  const Json& stores = facts_.at("stores");
  // Data without a supervised token is never split.
  const std::string name = held_out && stores.contains("held_out") ? "held_out" : "examples";
  if (stores.at(name).at("supervised") > 0) {
    return {entry_ / (name + ".h5"), files_, stores.at(name).at("fingerprint").get<std::string>()};
  }
  const std::string files = files_[0] + (files_.size() > 1 ? " and the others" : "");
  if (facts_.at("records") == 0) throw InputError("{}: there are no records in {}.", key, files);
  const Json& counts = facts_.at("counts");
  const bool too_long = counts.contains("dropped_answer_cut") || counts.contains("dropped_overlong");
  if (facts_.at("objective") != "sft") {
    throw InputError("{} has no example left: {}.{}", key, fmt::join(remarks(), "; "),
                     too_long ? " Raise data.max_length, or shorten the records." : "");
  }
  throw InputError("{} has no supervised token: {}. {}", key, fmt::join(remarks(), "; "),
                   too_long ? "Raise data.max_length, or shorten the records."
                            : "Give it records with an answer, or labels other than -100.");
}

std::string StoreSummary::totals(const SourceStore& store) const {
  const Json& totals = facts_.at("stores").at(store.path.stem().string());
  const Json& objective = facts_.at("objective");
  const bool are_pairs = objective != "sft" && !totals.contains("classes");
  const bool is_scored = objective == "reward" || objective == "classify";
  return fmt::format("{} {}{}, {} tokens{}", count_in(totals, "examples"), are_pairs ? "pair" : "example",
                     totals.at("examples") == 1 ? "" : "s", count_in(totals, "tokens"),
                     is_scored ? "" : fmt::format(", {} supervised", count_in(totals, "supervised")));
}

std::optional<std::string> StoreSummary::classes(const SourceStore& store) const {
  const Json& totals = facts_.at("stores").at(store.path.stem().string());
  if (!totals.contains("classes")) return std::nullopt;
  std::vector<std::string> counts;
  for (const Json& entry : totals.at("classes"))
    counts.push_back(fmt::format("{}: {}", printable_line(entry.at(0).get<std::string>()),
                                 grouped(entry.at(1).get<int64_t>())));
  return "by class, " + listed(counts);
}

std::vector<std::string> StoreSummary::remarks() const {
  std::vector<std::string> lines;
  for (const auto& [name, words, loses_tokens] : kOutcomes) {
    const auto found = facts_.at("counts").find(name);
    if (found == facts_.at("counts").end()) continue;
    const std::string what = fmt::format(fmt::runtime(words), facts_.at("limit").get<std::string>(),
                                         facts_.at("window").get<std::string>());
    lines.push_back(fmt::format("{} of {} records {} (first at {})", count_in(*found, "count"),
                                count_in(facts_, "records"), what, place(found->at("first"))));
  }
  for (const auto& [note, count] : facts_.at("notes").items()) {
    lines.push_back(fmt::format("{}: {}", printable_line(note), grouped(count.get<int64_t>())));
  }
  return lines;
}

bool StoreSummary::lost_tokens() const {
  return std::ranges::any_of(kOutcomes, [&](const Outcome& outcome) {
    return outcome.loses_tokens && facts_.at("counts").contains(outcome.name);
  });
}

std::string StoreSummary::samples(bool colour) const {
  std::string text;
  for (const Json& sample : facts_.at("samples")) {
    text += fmt::format("  {}\n", place(sample.at("place")));
    for (const Json& row : sample.at("rows")) {
      const auto name = row.at(0).get<std::string>();
      text += name.empty() ? "    " : fmt::format("    {:<12} ", name + ":");
      for (const Json& run : row.at(1)) {
        // White space matters in a template, so it is shown too.
        const std::string shown = printable_line(run.at(0).get<std::string>());
        const bool supervised = run.at(1).get<bool>();
        text += !supervised ? shown : colour ? "\x1b[30;42m" + shown + "\x1b[0m" : "[[" + shown + "]]";
      }
      text += "\n";
    }
  }
  return text;
}

std::string StoreSummary::place(const Json& source_and_position) const {
  return printable_line(record_place(files_.at(source_and_position.at(0).get<size_t>()),
                                     source_and_position.at(1).get<int64_t>()));
}

std::string source_label(std::string_view key, std::string_view name) {
  return name.empty() ? std::string(key) : fmt::format("{}[{}]", key, printable_line(name));
}

std::string grouped(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto cut = std::ssize(digits) - 3; cut > 0; cut -= 3) digits.insert(cut, ",");
  return digits;
}

std::optional<std::string> balance_remark(const StoreRef& train, std::span<const double> repeats,
                                          const ObjectiveConfig& objective) {
  std::vector<std::pair<std::string, double>> classes;
  for (size_t source = 0; source < train.sources.size(); ++source) {
    const Json facts = read_entry_facts(train.sources[source].path.parent_path());
    const Json own = facts.at("stores").at("examples").value("classes", Json::array());
    classes.resize(own.size());
    for (size_t index = 0; index < own.size(); ++index) {
      classes[index].first = own[index].at(0).get<std::string>();
      classes[index].second += repeats[source] * own[index].at(1).get<double>();
    }
  }
  if (objective.type == ObjectiveType::kto)
    return kto_balance(classes.at(0).second, classes.at(1).second, objective);
  std::vector<std::string> empty;
  for (const auto& [name, count] : classes) {
    if (count == 0) empty.push_back(printable_line(name));
  }
  if (empty.empty()) return std::nullopt;
  return "classes without an example, which the model cannot learn: " + listed(empty);
}

std::optional<std::string> overlap_remark(const StoreRef& train, const StoreRef& eval) {
  std::vector<int64_t> trained = TokenStore(train).record_hashes();
  std::ranges::sort(trained);
  const auto is_trained = [&](int64_t hash) { return std::ranges::binary_search(trained, hash); };
  const TokenStore store(eval);
  const std::vector<int64_t> scored = store.record_hashes();
  const auto first = std::ranges::find_if(scored, is_trained);
  if (first == scored.end()) return std::nullopt;
  return fmt::format(
      "{} of {} examples overlap with data.train, where they are also trained on (first at {})",
      grouped(std::ranges::count_if(scored, is_trained)), grouped(store.size()),
      printable_line(store.origin(first - scored.begin())));
}

std::string length_histogram(std::span<const int32_t> token_counts) {
  constexpr int64_t kMostRanges = 10;
  constexpr int64_t kBarWidth = 40;
  const auto [shortest, longest] = std::ranges::minmax(token_counts);
  const int64_t width = (longest - shortest) / kMostRanges + 1;
  std::vector<int64_t> counts((longest - shortest) / width + 1);
  for (const int32_t tokens : token_counts) ++counts[(tokens - shortest) / width];

  const int64_t most = std::ranges::max(counts);
  std::string text;
  for (int64_t range = 0; range < std::ssize(counts); ++range) {
    const int64_t first = shortest + range * width;
    const int64_t last = std::min<int64_t>(first + width - 1, longest);
    const std::string bar(kernels::divide_up(counts[range] * kBarWidth, most), '#');
    text += fmt::format("  {:>6} - {:<6} {:<{}} {}\n", first, last, bar, kBarWidth, grouped(counts[range]));
  }
  return text;
}

}  // namespace upcast
