#include "src/run/ranking.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "src/run/comparable.h"

namespace upcast {
namespace {

using Group = std::vector<const Standing*>;

std::optional<double> value_of(const Standing& run, Measure measure) {
  if (measure == Measure::accuracy) return run.accuracy();
  if (measure == Measure::training_loss) return run.training_loss;
  return run.result ? std::optional(run.result->loss) : std::nullopt;
}

// "a", "a and b", "a, b, c and 4 more".
std::string names_of(const Group& runs) {
  constexpr size_t kMostNames = 3;
  std::vector<std::string> names;
  for (const Standing* run : std::span(runs).first(std::min(runs.size(), kMostNames)))
    names.push_back(run->label);
  if (runs.size() > kMostNames) names.push_back(fmt::format("{} more", runs.size() - kMostNames));
  if (names.size() == 1) return names.front();
  return fmt::format("{} and {}", fmt::join(names.begin(), names.end() - 1, ", "), names.back());
}

template <class Predicate>
Group those_of(Group runs, Predicate wanted) {
  std::erase_if(runs, [&](const Standing* run) { return !wanted(*run); });
  return runs;
}

// The runs that have a value of one measure, divided into groups within which it can be compared.
struct Contest {
  Measure measure;
  std::vector<Group> groups;  // the largest first, and each from its best run down

  Contest(const Group& runs, Measure by) : measure(by) {
    for (const Standing* run : runs) {
      if (!value_of(*run, measure)) continue;
      const auto home =
          std::ranges::find_if(groups, [&](const Group& group) { return !barrier(*run, group); });
      (home == groups.end() ? groups.emplace_back() : *home).push_back(run);
    }
    const double sign = measure == Measure::accuracy ? -1 : 1;
    for (Group& group : groups)
      std::ranges::stable_sort(group, {}, [&](const Standing* run) { return sign * value(*run); });
    std::ranges::stable_sort(groups, std::greater(), &Group::size);
  }

  double value(const Standing& run) const { return value_of(run, measure).value(); }
  size_t largest() const { return groups.empty() ? 0 : groups.front().size(); }

  std::optional<std::string> barrier(const Standing& run, const Group& group) const {
    for (const Standing* member : group) {
      if (auto found = obstacle(run, *member, measure)) return found;
    }
    return std::nullopt;
  }

  // What sets a later group apart from the first.
  std::string difference(size_t group) const {
    for (const Standing* run : groups.at(group)) {
      if (const auto found = barrier(*run, groups.front())) return *found;
    }
    throw std::logic_error("two groups of runs do not differ");
  }
};

class Judge {
 public:
  explicit Judge(const std::vector<Standing>& runs) : runs_(runs) {
    for (const Standing& run : runs) all_.push_back(&run);
    sound_ = those_of(all_, [](const Standing& run) { return !run.went_wrong() && run.steps > 0; });
  }

  Ranking judge() {
    if (runs_.size() == 1) {
      ranking_.verdicts = {"No best: there is only one run."};
    } else if (sound_.empty()) {
      ranking_.verdicts = {"No best: every run diverged, failed or has yet to make a step."};
    } else if (sound_.size() == 1) {
      place(*sound_.front(), true);
      ranking_.verdicts = {
          fmt::format("Best: {}, since every other run diverged, failed or has yet to make a step.",
                      sound_.front()->label)};
    } else {
      decide(choose_contest());
    }
    for (const Group& rest : {sound_, all_}) {
      for (const Standing* run : rest) place(*run, false);
    }
    return ranking_;
  }

 private:
  Contest choose_contest() {
    if (those_of(sound_, [](const Standing& run) { return run.config.evaluates(); }).size() < 2) {
      Contest by_training(sound_, Measure::training_loss);
      if (by_training.largest() > 1)
        ranking_.notes.emplace_back(
            "For want of evaluation data, the training loss decides. It cannot show overfitting.");
      return by_training;
    }
    Contest by_loss(sound_, Measure::evaluation_loss);
    Contest by_accuracy(sound_, Measure::accuracy);
    if (by_accuracy.largest() <= std::max<size_t>(by_loss.largest(), 1)) return by_loss;
    Contest of_rivals(by_accuracy.groups.front(), Measure::evaluation_loss);
    if (of_rivals.groups.size() == 1) return by_loss;
    ranking_.notes.push_back(
        fmt::format("The runs differ in {}, so their losses cannot be compared, and accuracy decides.",
                    fmt::join(differences(of_rivals), " or ")));
    return by_accuracy;
  }

  void decide(const Contest& contest) {
    const std::string_view measure = choice_name(contest.measure);
    const Group unmeasured =
        those_of(sound_, [&](const Standing& run) { return !value_of(run, contest.measure); });
    if (contest.largest() < 2) {
      ranking_.verdicts = {
          contest.groups.size() < 2
              ? fmt::format("No best: there is no {} of {} to compare.", measure, names_of(unmeasured))
              : fmt::format("No best: the runs differ in {}, so their {}es cannot be compared.",
                            fmt::join(differences(contest), " or "), measure)};
      return;
    }

    const bool has_groups = contest.groups.size() > 1 && contest.groups[1].size() > 1;
    std::map<std::string, Group> loners;  // by what they differ in
    for (size_t index = 0; index < contest.groups.size(); ++index) {
      const Group& group = contest.groups[index];
      if (group.size() == 1) {
        loners[contest.difference(index)].push_back(group.front());
        continue;
      }
      crown(contest, group, has_groups ? std::to_string(index + 1) : "");
      if (index > 0) {
        ranking_.notes.push_back(fmt::format("Group {} cannot be compared with group 1: it differs in {}.",
                                             index + 1, contest.difference(index)));
      }
    }
    for (const auto& [difference, runs] : loners)
      note(fmt::format("Not compared, for a difference in {}", difference), runs);
    note(fmt::format("Not compared, having no {}", measure), unmeasured);
    note("Taken to have the data that their settings name, as no checkpoint has its fingerprint",
         those_of(ranked_, [&](const Standing& run) { return !records_data(run, contest.measure); }));
    note("Not finished, so the order may change",
         those_of(ranked_, [](const Standing& run) { return run.state != RunState::finished; }));
  }

  static std::set<std::string> differences(const Contest& contest) {
    std::set<std::string> found;
    for (size_t group = 1; group < contest.groups.size(); ++group) found.insert(contest.difference(group));
    return found;
  }

  void crown(const Contest& contest, const Group& group, const std::string& name) {
    const double top = contest.value(*group.front());
    const auto is_best = [&](const Standing& run) { return contest.value(run) == top; };
    for (const Standing* run : group) place(*run, is_best(*run), name);
    ranked_.insert(ranked_.end(), group.begin(), group.end());
    const Group best = those_of(group, is_best);
    const bool by_accuracy = contest.measure == Measure::accuracy;
    const std::string among = !name.empty() ? " of group " + name
                              : group.size() < sound_.size()
                                  ? fmt::format(" of the {} that can be compared", group.size())
                                  : "";
    ranking_.verdicts.push_back(fmt::format("Best{}: {}, {} the {} {}, {}.", among, names_of(best),
                                            best.size() > 1 ? "tied for" : "with",
                                            by_accuracy ? "highest" : "lowest", choice_name(contest.measure),
                                            by_accuracy ? accuracy_text(top) : loss_text(top)));
  }

  void note(std::string_view text, const Group& runs) {
    if (!runs.empty()) ranking_.notes.push_back(fmt::format("{}: {}.", text, names_of(runs)));
  }

  // Does nothing if the run has a place.
  void place(const Standing& run, bool is_best, const std::string& group = "") {
    const auto index = static_cast<size_t>(&run - runs_.data());
    if (std::ranges::count(ranking_.places, index, &Ranking::Place::run) == 0)
      ranking_.places.push_back({index, is_best, group});
  }

  const std::vector<Standing>& runs_;
  Group all_;
  Group sound_;   // those that may compete
  Group ranked_;  // those that were compared with another
  Ranking ranking_;
};

}  // namespace

Ranking rank_runs(const std::vector<Standing>& runs) {
  return Judge(runs).judge();
}

std::string loss_text(double loss) {
  const bool is_usual = loss == 0 || (std::abs(loss) >= 0.01 && std::abs(loss) < 1000);
  return is_usual ? fmt::format("{:.4f}", loss) : fmt::format("{:.3e}", loss);
}

std::string accuracy_text(double accuracy) {
  return fmt::format("{:.2f}%", 100 * accuracy);
}

}  // namespace upcast
