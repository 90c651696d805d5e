#include "dist/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <list>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

#include "dist/ending.h"
#include "dist/mpi_calls.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;
using Duration = std::chrono::steady_clock::duration;

constexpr Duration kTick = 25ms;
constexpr Duration kBeat = 200ms;
// A longer gap between ticks means that this process did not run, as when a whole job is suspended. It does
// not count against the others.
constexpr Duration kLongestTick = 250ms;
// How long rank 0 waits to see whether all ranks fail alike, and how long the others wait for its verdict.
constexpr Duration kAlikeWindow = 3s;
constexpr Duration kVerdictWindow = 8s;
// Without rank 0, each rank delays its error by this much per rank below it, so that only one prints.
constexpr Duration kTurn = 500ms;
constexpr int kLastTurn = 8;
// A neighbour that is gone may have obeyed a Kind::end that is still on its way to this rank.
constexpr Duration kReasonWindow = 200ms;
constexpr size_t kLongestText = 60000;

enum class Kind : int32_t { beat, failure, death, end, goodbye };

// The header of every message. A failure's text follows it.
struct Pulse {
  Kind kind = Kind::beat;
  int32_t value = 0;  // the exit status of a failure or an end; the rank of a death
  uint64_t progress = 0;
  uint64_t started = 0;  // collectives of both kinds
  uint64_t finished = 0;
  bool waiting = false;  // in a collective whose wait is limited
  bool long_work = false;
  std::array<char, 158> activity{"starting"};
};

struct Failure {
  int rank;
  Pulse pulse;
  std::string text;
};

struct Peer {
  Pulse pulse;
  Duration heard{};
  Duration moved{};
  bool gone = false;  // has said goodbye
};

// Messages between watchdogs. Nothing here waits for a peer.
class Mailbox {
 public:
  struct Message {
    int from;
    Pulse pulse;
    std::string text;
  };

  Mailbox() { listen(); }

  void send(int peer, const Pulse& pulse, std::string_view text = {}) {
    Outgoing& out = outgoing_.emplace_back();
    out.bytes.assign(reinterpret_cast<const char*>(&pulse), sizeof pulse)
        .append(text.substr(0, kLongestText));
    // A peer that cannot be reached shows as a silent one.
    const std::lock_guard lock(mpi_mutex());
    if (MPI_Isend(out.bytes.data(), static_cast<int>(out.bytes.size()), MPI_BYTE, peer, kWatchdogTag,
                  MPI_COMM_WORLD, &out.request) != MPI_SUCCESS) {
      outgoing_.pop_back();
    }
  }

  bool all_sent() {
    const std::lock_guard lock(mpi_mutex());
    while (!outgoing_.empty()) {
      int done = 0;
      if (MPI_Test(&outgoing_.front().request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0) break;
      outgoing_.pop_front();
    }
    return outgoing_.empty();
  }

  std::optional<Message> receive() {
    int done = 0;
    MPI_Status status;
    call_mpi(MPI_Test, &request_, &done, &status);
    if (done == 0) return std::nullopt;
    int length = 0;
    call_mpi(MPI_Get_count, &status, MPI_BYTE, &length);
    Message message{status.MPI_SOURCE, {}, incoming_.substr(sizeof(Pulse), length - sizeof(Pulse))};
    std::memcpy(&message.pulse, incoming_.data(), sizeof(Pulse));
    listen();
    return message;
  }

  void close() {
    call_mpi(MPI_Cancel, &request_);
    call_mpi(MPI_Wait, &request_, MPI_STATUS_IGNORE);
  }

 private:
  struct Outgoing {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void listen() {
    call_mpi(MPI_Irecv, incoming_.data(), static_cast<int>(incoming_.size()), MPI_BYTE, MPI_ANY_SOURCE,
             kWatchdogTag, MPI_COMM_WORLD, &request_);
  }

  std::string incoming_ = std::string(sizeof(Pulse) + kLongestText, '\0');
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::list<Outgoing> outgoing_;
};

}  // namespace

std::string describe_rank(int rank, std::string_view host, std::string_view activity) {
  return fmt::format("rank {} on {} ({})", rank, host, activity);
}

class Watchdog::Thread {
 public:
  Thread(int rank, std::vector<std::string> hosts, Neighbour neighbour, Vitals& vitals)
      : rank_(rank),
        size_(static_cast<int>(hosts.size())),
        hosts_(std::move(hosts)),
        neighbour_(neighbour),
        vitals_(vitals),
        peers_(size_),
        thread_([this] { run(); }) {}

  void report(int status, std::string message) {
    const std::lock_guard lock(mutex_);
    if (!own_failure_) own_failure_ = {rank_, pulse(Kind::failure, status), std::move(message)};
    wake_.notify_one();
  }

  void close() {
    closing_ = true;
    wake_.notify_one();
    thread_.join();
  }

 private:
  void run() {
    try {
      for (auto last = std::chrono::steady_clock::now(); tick();) {
        std::unique_lock lock(mutex_);
        wake_.wait_for(lock, closing_ ? Duration(1ms) : kTick);
        const auto time = std::chrono::steady_clock::now();
        now_ += std::min(time - std::exchange(last, time), kLongestTick);
      }
      mailbox_.close();
    } catch (const std::exception& error) {
      end_job(1, fmt::format("{}: {}", describe(rank_, pulse(Kind::beat)), error.what()));
    }
  }

  // Returns false once this rank and those that it watches have all sent Kind::goodbye.
  bool tick() {
    if (neighbour_.pid != 0 && kill(neighbour_.pid, 0) != 0 && errno == ESRCH) {
      neighbour_.pid = 0;
      death_due_ = now_ + kReasonWindow;
    }
    while (auto message = mailbox_.receive()) handle(std::move(*message));
    note(rank_, pulse(Kind::beat));
    if (death_due_ && now_ >= *death_due_) {
      death_due_.reset();
      announce_death(neighbour_.rank);
    }
    announce_own_failure();

    if (!said_goodbye_ && (closing_ || now_ >= next_beat_)) {
      said_goodbye_ = closing_;
      next_beat_ = now_ + kBeat;
      const Pulse beat = pulse(said_goodbye_ ? Kind::goodbye : Kind::beat);
      for (int peer = first_watched(); peer < end_watched(); ++peer) mailbox_.send(peer, beat);
    }

    judge_failures();
    judge_silence();
    if (rank_ == 0) judge_stall();
    if (last_word_ && now_ >= last_word_->due) end_job(last_word_->status, last_word_->text);

    const bool sent = mailbox_.all_sent();
    return !(said_goodbye_ && sent &&
             std::all_of(peers_.begin() + first_watched(), peers_.begin() + end_watched(),
                         [](const Peer& peer) { return peer.gone; }));
  }

  int first_watched() const { return rank_ == 0 ? 1 : 0; }
  int end_watched() const { return rank_ == 0 ? size_ : 1; }

  Pulse pulse(Kind kind, int value = 0) const {
    const bool in_tensor = vitals_.tensor_started > vitals_.tensor_finished;
    const bool in_host = vitals_.host_started > vitals_.host_finished;
    Pulse result{.kind = kind,
                 .value = value,
                 .progress = vitals_.progress,
                 .started = vitals_.tensor_started + vitals_.host_started - vitals_.discounted,
                 .finished = vitals_.tensor_finished + vitals_.host_finished - vitals_.discounted,
                 .waiting = in_tensor || (in_host && vitals_.lockstep),
                 .long_work = vitals_.long_work > 0,
                 .activity = {}};
    const std::lock_guard lock(vitals_.activity_mutex);
    vitals_.activity.copy(result.activity.data(), result.activity.size() - 1);
    return result;
  }

  void note(int rank, const Pulse& latest) {
    Peer& peer = peers_[rank];
    if (latest.progress != peer.pulse.progress || latest.long_work) peer.moved = now_;
    peer.heard = now_;
    peer.pulse = latest;
    peer.gone |= latest.kind == Kind::goodbye;
  }

  void handle(Mailbox::Message message) {
    note(message.from, message.pulse);
    if (message.pulse.kind == Kind::end) leave(message.pulse.value);
    if (message.pulse.kind == Kind::death) announce_death(message.pulse.value);
    if (message.pulse.kind == Kind::failure) add({message.from, message.pulse, std::move(message.text)});
  }

  void announce_death(int rank) {
    if (rank_ != 0 && rank != 0) return mailbox_.send(0, pulse(Kind::death, rank));
    speak(0s, 1,
          fmt::format("{} has died. It crashed or was killed, perhaps for lack of memory.",
                      describe(rank, peers_[rank].pulse)));
  }

  void announce_own_failure() {
    const std::lock_guard lock(mutex_);
    if (!own_failure_ || std::exchange(announced_, true)) return;
    if (rank_ == 0) return add(*own_failure_);
    mailbox_.send(0, own_failure_->pulse, own_failure_->text);
    speak(kVerdictWindow, own_failure_->pulse.value, describe(*own_failure_));
  }

  void add(Failure failure) {
    if (failures_.empty()) first_failure_at_ = now_;
    failures_.push_back(std::move(failure));
  }

  void judge_failures() {
    if (failures_.empty()) return;
    const Failure& first = failures_.front();
    const bool alike = std::ranges::all_of(failures_, [&](const Failure& f) { return f.text == first.text; });
    if (alike && std::ssize(failures_) == size_) end_job(first.pulse.value, first.text);
    // A rank that has entered a later collective is past the place where the first one failed.
    const bool passed = std::ranges::any_of(
        peers_, [&](const Peer& peer) { return peer.pulse.started > first.pulse.started; });
    if (!alike || passed || now_ - first_failure_at_ >= kAlikeWindow) {
      speak(0s, first.pulse.value, describe(first));
    }
  }

  void judge_silence() {
    // Ranks that were lost together were last heard up to a beat apart.
    std::vector<int> quiet;
    bool overdue = false;
    for (int rank = first_watched(); rank < end_watched(); ++rank) {
      if (peers_[rank].gone) continue;
      if (now_ - peers_[rank].heard >= timeout() - std::min(2 * kBeat, timeout() / 4)) quiet.push_back(rank);
      overdue |= now_ - peers_[rank].heard >= timeout();
    }
    if (!overdue) return;
    speak(0s, 1,
          fmt::format("{} has been silent for {}{}. It is frozen, or its host or network is down.",
                      describe(quiet[0], peers_[quiet[0]].pulse), describe_timeout(),
                      quiet.size() > 1 ? fmt::format(", like {} more", quiet.size() - 1) : ""));
  }

  void judge_stall() {
    if (!failures_.empty()) return;  // the failure is why the others wait, and makes the better message
    const auto moving = [&](const Peer& peer) { return now_ - peer.moved < timeout(); };
    const auto waiting = [](const Peer& peer) { return peer.pulse.waiting; };
    const auto fading = [&](const Peer& peer) { return now_ - peer.heard > timeout() / 2; };
    if (std::ranges::any_of(peers_, moving) || std::ranges::none_of(peers_, waiting) ||
        std::ranges::any_of(peers_, fading)) {
      return;
    }
    const auto position = [](const Peer& peer) {
      return std::tuple(peer.pulse.started > peer.pulse.finished, peer.pulse.finished, peer.pulse.started);
    };
    const auto [last, first] = std::ranges::minmax_element(peers_, {}, position);
    const std::string who = describe(static_cast<int>(last - peers_.begin()), last->pulse);
    speak(0s, 1,
          position(*last) == position(*first)
              ? fmt::format("{} and every other rank have waited in a collective for {}. A device or the "
                            "network between devices has stopped.",
                            who, describe_timeout())
              : fmt::format("{} has made no progress for {}, while other ranks wait for it.", who,
                            describe_timeout()));
  }

  // Ends the job with `text` after `delay` and this rank's turn, unless another rank ends it first.
  void speak(Duration delay, int status, std::string text) {
    const Duration due = now_ + delay + kTurn * std::clamp(rank_ - 1, 0, kLastTurn);
    if (!last_word_ || due < last_word_->due) last_word_ = {due, status, std::move(text)};
  }

  [[noreturn]] void end_job(int status, std::string_view text) {
    print_error(text);
    const Deadline deadline(10s, status);
    std::fflush(stdout);  // once any rank has exited, the launcher may kill this one
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) mailbox_.send(peer, pulse(Kind::end, status));
    }
    for (int tries = 0; tries < 20 && !mailbox_.all_sent(); ++tries) std::this_thread::sleep_for(kTick);
    leave(status);
  }

  Duration timeout() const { return vitals_.timeout.load(); }
  std::string describe_timeout() const {
    return fmt::format("{:g} s (parallel.timeout)", std::chrono::duration<double>(timeout()).count());
  }
  std::string describe(int rank, const Pulse& latest) const {
    return describe_rank(rank, hosts_[rank], latest.activity.data());
  }
  std::string describe(const Failure& failure) const {
    return fmt::format("{}: {}", describe(failure.rank, failure.pulse), failure.text);
  }

  struct LastWord {
    Duration due;
    int status;
    std::string text;
  };

  const int rank_;
  const int size_;
  const std::vector<std::string> hosts_;
  Neighbour neighbour_;
  Vitals& vitals_;

  // Shared with other threads.
  std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<Failure> own_failure_;
  std::atomic<bool> closing_ = false;

  Mailbox mailbox_;
  Duration now_{};  // the time for which this thread has been running
  Duration next_beat_{};
  std::vector<Peer> peers_;
  std::vector<Failure> failures_;  // on rank 0, in order of arrival
  Duration first_failure_at_{};
  std::optional<Duration> death_due_;  // when to report the neighbour's death
  std::optional<LastWord> last_word_;
  bool announced_ = false;
  bool said_goodbye_ = false;
  std::thread thread_;
};

Watchdog::Watchdog(int rank, std::vector<std::string> hosts, Neighbour neighbour, Vitals& vitals)
    : thread_(std::make_unique<Thread>(rank, std::move(hosts), neighbour, vitals)) {}

Watchdog::~Watchdog() = default;

void Watchdog::report(int status, std::string message) {
  thread_->report(status, std::move(message));
}

void Watchdog::close() {
  thread_->close();
}

}  // namespace upcast::dist
