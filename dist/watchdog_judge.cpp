#include "dist/watchdog_judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "dist/watchdog.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;

// How long rank 0 waits to see whether all ranks fail alike.
constexpr Duration kAlikeWindow = 3s;
// After one rank has fallen silent, another that takes longer than this to answer counts as lost with it.
constexpr Duration kAnswerWindow = 2s;

std::string describe_timeout(Duration timeout) {
  return fmt::format("{:g} s (parallel.timeout)", std::chrono::duration<double>(timeout).count());
}

}  // namespace

std::string describe_death(std::string_view who) {
  return fmt::format("{} has died. It crashed or was killed, perhaps for lack of memory.", who);
}

std::string describe_silence(std::string_view who, Duration timeout, size_t more) {
  return fmt::format("{} has been silent for {}{}. It is frozen, or its host or network is down.", who,
                     describe_timeout(timeout), more > 0 ? fmt::format(", like {} more", more) : "");
}

void Judge::hear(const Message& message, Duration now) {
  const Pulse& pulse = message.pulse;
  if (pulse.kind == Pulse::Kind::failure) {
    if (failures_.empty()) first_failure_at_ = now;
    failures_.push_back(message);
  } else if (pulse.kind == Pulse::Kind::silence) {
    if (silent_.empty()) call_roll(now);  // the answers to an earlier one are out of date
    silent_.emplace(pulse.value, message.text);
  } else if (pulse.kind == Pulse::Kind::answer && roll_ && pulse.value == rolls_) {
    roll_->answers[message.from] = pulse;
  }
}

std::optional<Verdict> Judge::decide(const Digest& job, Duration now, Duration timeout) {
  if (std::exchange(progress_, job.progress) != job.progress || job.long_work) moved_ = now;
  if (auto verdict = judge_failures(job, now)) return verdict;
  if (!silent_.empty()) return judge_silence(now, timeout);
  // A failure is why the others wait, and makes the better message.
  if (!failures_.empty() || !job.waiting || now - moved_ < timeout) {
    roll_.reset();
    return std::nullopt;
  }
  if (!roll_) call_roll(now);
  return judge_stall(job, timeout);
}

std::optional<int> Judge::take_roll_call() {
  return roll_ && !std::exchange(roll_->sent, true) ? std::optional(rolls_) : std::nullopt;
}

void Judge::call_roll(Duration now) {
  roll_ = {.begun = now};
  ++rolls_;
}

std::optional<Verdict> Judge::judge_failures(const Digest& job, Duration now) const {
  if (failures_.empty()) return std::nullopt;
  const Message& first = failures_.front();
  const bool alike =
      std::ranges::all_of(failures_, [&](const auto& each) { return each.text == first.text; });
  if (alike && failures_.size() == hosts_.size()) return Verdict{first.pulse.value, first.text};
  // A rank that has entered a later collective is past the place where the first one failed.
  const bool passed = job.started > first.pulse.own.started;
  if (alike && !passed && now - first_failure_at_ < kAlikeWindow) return std::nullopt;
  return Verdict{first.pulse.value,
                 fmt::format("{}: {}", describe(first.from, first.pulse.activity.data()), first.text)};
}

// A rank whose watchers were lost with it is never reported, and shows only by not answering. The lowest of
// the lost ranks is always reported, by its parent.
std::optional<Verdict> Judge::judge_silence(Duration now, Duration timeout) const {
  const auto answered = [&](const auto& entry) { return roll_->answers.contains(entry.first); };
  const size_t absent = hosts_.size() - roll_->answers.size();
  const size_t reported = silent_.size() - std::ranges::count_if(silent_, answered);
  if (absent > reported && now - roll_->begun < kAnswerWindow) return std::nullopt;
  // One that answers is alive, and cut off from a rank that watches it.
  const auto& [rank, activity] =
      reported > 0 ? *std::ranges::find_if_not(silent_, answered) : *silent_.begin();
  return Verdict{1, describe_silence(describe(rank, activity), timeout, absent - (reported > 0 ? 1 : 0))};
}

std::optional<Verdict> Judge::judge_stall(const Digest& job, Duration timeout) const {
  // A rank that does not answer will be reported as silent.
  if (roll_->answers.size() < hosts_.size()) return std::nullopt;
  Digest answered;
  for (const auto& [rank, pulse] : roll_->answers) answered.add(pulse.own);
  if (answered.progress != job.progress) return std::nullopt;  // the news is still on its way up the tree

  const auto position = [](const auto& answer) {
    const Pulse& pulse = answer.second;
    return std::tuple(pulse.own.started > pulse.finished, pulse.finished, pulse.own.started);
  };
  const auto [last, first] = std::ranges::minmax_element(roll_->answers, {}, position);
  const std::string who = describe(last->first, last->second.activity.data());
  return Verdict{1,
                 position(*last) == position(*first)
                     ? fmt::format("{} and every other rank have waited in a collective for {}. A device or "
                                   "the network between devices has stopped.",
                                   who, describe_timeout(timeout))
                     : fmt::format("{} has made no progress for {}, while other ranks wait for it.", who,
                                   describe_timeout(timeout))};
}

std::string Judge::describe(int rank, std::string_view activity) const {
  return describe_rank(rank, hosts_[rank], activity);
}

}  // namespace upcast::dist
