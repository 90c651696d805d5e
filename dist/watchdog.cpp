#include "dist/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "dist/ending.h"
#include "dist/routes.h"
#include "dist/watchdog_judge.h"
#include "dist/watchdog_mail.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;
using Kind = Pulse::Kind;

constexpr Duration kTick = 25ms;
constexpr Duration kBeat = 200ms;
// A longer gap between ticks means that this process did not run, as when a whole job is suspended. It does
// not count against the others.
constexpr Duration kLongestTick = 250ms;
// How long a rank waits for rank 0's verdict on what it has reported.
constexpr Duration kVerdictWindow = 8s;
// Without rank 0, each rank delays its error by this much per rank below it, so that only one prints.
constexpr Duration kTurn = 500ms;
constexpr int kLastTurn = 8;
// A neighbour that is gone may have obeyed a Kind::end that is still on its way to this rank.
constexpr Duration kReasonWindow = 200ms;
// How long a Kind::end may take to leave. Most ranks have had no message from its sender, which must connect.
constexpr Duration kEndWindow = 1s;
// A launcher that ends a job wakes its frozen ranks, before it kills them. They may have missed the
// Kind::end, and must not blame the ranks that obeyed it.
constexpr Duration kThawWindow = 4s;
// With this many, one child of rank 0 outlives a first host of eight ranks.
constexpr int kFanOut = 8;

// A rank whose heartbeats this one gets.
struct Watched {
  Pulse pulse;
  Duration heard{};
  bool gone = false;      // has said goodbye
  bool reported = false;  // as silent
};

// The rank that has `rank` as its Neighbour.
int next_on_host(std::span<const std::string> hosts, int rank) {
  size_t next = (rank + 1) % hosts.size();
  while (hosts[next] != hosts[rank]) next = (next + 1) % hosts.size();
  return static_cast<int>(next);
}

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
        parent_(RankTree{size_, kFanOut}.parent(rank)),
        children_(RankTree{size_, kFanOut}.children(rank)),
        neighbour_(neighbour),
        vitals_(vitals),
        judge_(hosts_) {
    listeners_.insert(children_.begin(), children_.end());
    if (rank_ != 0) listeners_.insert(parent_);
    for (const int peer : listeners_) watched_[peer];
    if (neighbour_.rank != rank_) {
      watched_[neighbour_.rank];
      listeners_.insert(next_on_host(hosts_, rank_));
    }
    thread_ = std::thread([this] { run(); });
  }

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
        const Duration gap = time - std::exchange(last, time);
        now_ += std::min(gap, kLongestTick);
        if (gap >= timeout()) quiet_until_ = now_ + kThawWindow;
      }
      mailbox_.close();
    } catch (const std::exception& error) {
      end_job(1, fmt::format("{}: {}", describe(rank_, pulse(Kind::beat).activity.data()), error.what()));
    }
  }

  // Returns false once this rank and those that it watches have all sent Kind::goodbye.
  bool tick() {
    if (neighbour_.pid != 0 && kill(neighbour_.pid, 0) != 0 && errno == ESRCH) {
      neighbour_.pid = 0;
      death_due_ = now_ + kReasonWindow;
    }
    while (const auto message = mailbox_.receive()) handle(*message);
    announce_death();
    announce_own_failure();
    announce_silence();
    beat();
    if (rank_ == 0) judge();
    if (last_word_ && now_ >= last_word_->due) end_job(last_word_->status, last_word_->text);

    const bool sent = mailbox_.all_sent();
    return !(listeners_.empty() && sent &&
             std::ranges::all_of(watched_, [](const auto& entry) { return entry.second.gone; }));
  }

  // From any thread, so without Pulse::subtree.
  Pulse pulse(Kind kind, int value = 0) const {
    const bool in_tensor = vitals_.tensor_started > vitals_.tensor_finished;
    const bool in_host = vitals_.host_started > vitals_.host_finished;
    Pulse result{.kind = kind,
                 .value = value,
                 .own = {.progress = vitals_.progress,
                         .started = vitals_.tensor_started + vitals_.host_started - vitals_.discounted,
                         .waiting = in_tensor || (in_host && vitals_.lockstep),
                         .long_work = vitals_.long_work > 0},
                 .finished = vitals_.tensor_finished + vitals_.host_finished - vitals_.discounted,
                 .activity = {}};
    const std::lock_guard lock(vitals_.activity_mutex);
    vitals_.activity.copy(result.activity.data(), result.activity.size() - 1);
    return result;
  }

  Pulse heartbeat() const {
    Pulse result = pulse(Kind::beat);
    result.subtree = result.own;
    for (const int child : children_) result.subtree.add(watched_.at(child).pulse.subtree);
    return result;
  }

  // Goodbyes go up the tree and then down, so rank 0 stays to judge until every rank is closing.
  bool may_leave(int listener) const {
    const auto is_gone = [&](int peer) { return watched_.at(peer).gone; };
    return closing_ && std::ranges::all_of(children_, is_gone) &&
           (rank_ == 0 || listener == parent_ || is_gone(parent_));
  }

  void beat() {
    const bool due = now_ >= next_beat_;
    if (!due && !closing_) return;
    if (due) next_beat_ = now_ + kBeat;
    Pulse latest = heartbeat();
    if (rank_ == 0) roots_activity_ = latest.activity.data();
    for (auto listener = listeners_.begin(); listener != listeners_.end();) {
      const bool last = may_leave(*listener);
      latest.kind = last ? Kind::goodbye : Kind::beat;
      const bool is_child = std::ranges::binary_search(children_, *listener);
      if (due || last) mailbox_.send(*listener, latest, is_child ? roots_activity_ : "");
      listener = last ? listeners_.erase(listener) : std::next(listener);
    }
  }

  void handle(const Message& message) {
    const Pulse& got = message.pulse;
    if (got.kind == Kind::beat || got.kind == Kind::goodbye) {
      Watched& peer = watched_.at(message.from);
      peer.pulse = got;
      peer.heard = now_;
      peer.gone = got.kind == Kind::goodbye;
      if (message.from == parent_) roots_activity_ = message.text;
    } else if (got.kind == Kind::end) {
      leave(got.value);
    } else if (got.kind == Kind::death) {
      speak(0s, 1, describe_death(describe(got.value, message.text)));
    } else if (got.kind == Kind::roll_call) {
      mailbox_.send(0, pulse(Kind::answer, got.value));
    } else {
      judge_.hear(message, now_);
    }
  }

  // Directly and not through the tree, which may be what has broken.
  void tell_rank_zero(const Pulse& news, const std::string& text) {
    if (rank_ == 0) return handle({rank_, news, text});
    mailbox_.send(0, news, text);
  }

  void announce_death() {
    if (!death_due_ || now_ < *death_due_) return;
    death_due_.reset();
    const std::string activity = watched_.at(neighbour_.rank).pulse.activity.data();
    if (neighbour_.rank == 0) return speak(0s, 1, describe_death(describe(0, activity)));
    tell_rank_zero(pulse(Kind::death, neighbour_.rank), activity);
  }

  void announce_own_failure() {
    const std::lock_guard lock(mutex_);
    if (!own_failure_ || std::exchange(announced_, true)) return;
    const auto& [from, failed, text] = *own_failure_;
    tell_rank_zero(failed, text);
    if (rank_ != 0)
      speak(kVerdictWindow, failed.value,
            fmt::format("{}: {}", describe(from, failed.activity.data()), text));
  }

  void announce_silence() {
    for (auto& [rank, peer] : watched_) {
      if (peer.gone || now_ - peer.heard < timeout() || std::exchange(peer.reported, true)) continue;
      const std::string activity = peer.pulse.activity.data();
      if (rank == 0) {
        speak(0s, 1, describe_silence(describe(0, activity), timeout()));
        continue;
      }
      tell_rank_zero(pulse(Kind::silence, rank), activity);
      if (rank_ == 0) continue;
      // If no verdict follows the loss of the parent, rank 0 was lost with it.
      const std::string who = rank == parent_ ? describe(0, roots_activity_) : describe(rank, activity);
      speak(kVerdictWindow, 1, describe_silence(who, timeout()));
    }
  }

  void judge() {
    if (auto verdict = judge_.decide(heartbeat().subtree, now_, timeout()))
      return speak(0s, verdict->status, std::move(verdict->text));
    if (const std::optional<int> number = judge_.take_roll_call()) {
      tell_all(pulse(Kind::roll_call, *number));
      tell_rank_zero(pulse(Kind::answer, *number), "");
    }
  }

  void tell_all(const Pulse& news) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) mailbox_.send(peer, news);
    }
  }

  // Ends the job with `text` after `delay` and this rank's turn, unless another rank ends it first.
  void speak(Duration delay, int status, std::string text) {
    const Duration due = std::max(now_ + delay, quiet_until_) + kTurn * std::clamp(rank_ - 1, 0, kLastTurn);
    if (!last_word_ || due < last_word_->due) last_word_ = {due, status, std::move(text)};
  }

  [[noreturn]] void end_job(int status, std::string_view text) {
    print_error(text);
    const Deadline deadline(10s, status);
    std::fflush(stdout);  // once any rank has exited, the launcher may kill this one
    tell_all(pulse(Kind::end, status));
    const auto limit = std::chrono::steady_clock::now() + kEndWindow;
    while (!mailbox_.all_sent() && std::chrono::steady_clock::now() < limit) std::this_thread::sleep_for(1ms);
    leave(status);
  }

  Duration timeout() const { return vitals_.timeout.load(); }
  std::string describe(int rank, std::string_view activity) const {
    return describe_rank(rank, hosts_[rank], activity);
  }

  struct LastWord {
    Duration due;
    int status;
    std::string text;
  };

  const int rank_;
  const int size_;
  const std::vector<std::string> hosts_;
  const int parent_;
  const std::vector<int> children_;
  Neighbour neighbour_;
  Vitals& vitals_;

  // Shared with other threads.
  std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<Message> own_failure_;
  std::atomic<bool> closing_ = false;

  Mailbox mailbox_;
  Judge judge_;     // used on rank 0
  Duration now_{};  // the time for which this thread has been running
  Duration next_beat_{};
  Duration quiet_until_{};
  std::map<int, Watched> watched_;  // the parent, the children and the neighbour
  std::set<int> listeners_;         // the ranks that watch this one, until it has said goodbye to them
  std::string roots_activity_ = "starting";
  std::optional<Duration> death_due_;  // when to report the neighbour's death
  std::optional<LastWord> last_word_;
  bool announced_ = false;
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
