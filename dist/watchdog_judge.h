// Rank 0's part of the watchdog: from what the ranks report, it decides that the job has failed, and why.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dist/watchdog_message.h"

namespace upcast::dist {

using Duration = std::chrono::steady_clock::duration;

struct Verdict {
  int status;
  std::string text;
};

// The messages that other ranks need too, when rank 0 is lost. `who` is from describe_rank.
std::string describe_death(std::string_view who);
std::string describe_silence(std::string_view who, Duration timeout, size_t more = 0);

// Heartbeats bring rank 0 only a digest, which shows that something is wrong but not where. For that it
// calls the roll: every rank answers it directly, once. This class sends nothing, and reads no clock.
class Judge {
 public:
  explicit Judge(std::span<const std::string> hosts) : hosts_(hosts) {}

  // Takes a failure, a silence or an answer, rank 0's own included.
  void hear(const Message& message, Duration now);
  // `job` is the digest of all ranks.
  std::optional<Verdict> decide(const Digest& job, Duration now, Duration timeout);
  // The number of a roll call that decide() has begun, and that is still to be sent.
  std::optional<int> take_roll_call();

 private:
  struct Roll {
    Duration begun;
    std::map<int, Pulse> answers;
    bool sent = false;
  };

  void call_roll(Duration now);
  std::optional<Verdict> judge_failures(const Digest& job, Duration now) const;
  std::optional<Verdict> judge_silence(Duration now, Duration timeout) const;
  std::optional<Verdict> judge_stall(const Digest& job, Duration timeout) const;
  std::string describe(int rank, std::string_view activity) const;

  std::span<const std::string> hosts_;
  std::vector<Message> failures_;  // in order of arrival
  Duration first_failure_at_{};
  std::map<int, std::string> silent_;  // each rank's last activity
  uint64_t progress_ = 0;
  Duration moved_{};
  std::optional<Roll> roll_;
  int rolls_ = 0;
};

}  // namespace upcast::dist
