#include "src/run/trackers.h"

#include "src/config/schema.h"
#include "src/config/settings.h"
#include "src/config/sources.h"
#include "src/report/metrics_file.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/support/signals.h"

namespace upcast {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How long senders that still make progress may go on. A launch with nothing to train is how a long backlog
// is sent. A sender gives up sooner on a tracker that does not answer.
constexpr std::chrono::seconds kLastWait = 30s;
constexpr std::chrono::seconds kIdleWait = 10min;
constexpr std::chrono::seconds kTimeToLeave = 5s;

// A hash of what decides the updates. Paths are left out, since the fingerprints stand for their contents.
std::string recipe_of(Config config, const RunRecord& record) {
  Hasher hasher;
  for (const Key& key : schema(config)) {
    if (key.role == KeyRole::result) hasher.add(record.settings.value(key.name, Json()).dump());
  }
  for (const double share : shares_of(config.data.train)) hasher.add(fmt::to_string(share));
  for (const auto& [name, fingerprint] : record.fingerprints) {
    if (!name.starts_with("data.eval") && !name.starts_with("data.files")) hasher.add(name).add(fingerprint);
  }
  return hasher.add(record.base.sampled).add(record.base.weights).hex();
}

}  // namespace

Trackers::~Trackers() {
  try {
    close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): each sender ends when its socket closes
  }
}

void Trackers::tell(Tracker tracker, const Json& message) {
  const auto [sender, is_new] = senders_.try_emplace(tracker);
  if (is_new) {
    try {
      sender->second =
          std::make_unique<PythonProcess>("upcast.tracking.sender", PythonProcess::Session::kOwn);
      tell(tracker, {{"tracker", choice_name(tracker)}, {"on_terminal", terminal_columns() > 0}});
    } catch (const SystemError& error) {
      warn("report.to: nothing is sent to {}, and training goes on. {}", choice_name(tracker), error.what());
    }
  }
  if (sender->second)
    sender->second->write(message.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

void Trackers::close() {
  std::erase_if(senders_, [](const auto& sender) { return !sender.second; });
  if (senders_.empty()) return;
  const dist::Job::LongWork patience(job_, "sending the last metrics to the trackers");
  const std::chrono::seconds limit = has_trained_ ? kLastWait : kIdleWait;
  for (const auto& [tracker, sender] : senders_) tell(tracker, {{"close", limit.count()}});

  const Clock::time_point start = Clock::now();
  const auto check = [&] {
    const bool is_interrupted = !has_trained_ && caught_stop_signal();
    if (Clock::now() - start > (is_interrupted ? 0s : limit) + kTimeToLeave) throw StoppedError("too late");
  };
  for (const auto& [tracker, sender] : senders_) {
    bool has_replied = false;  // as it does once it has sent everything, or has given its own warning
    try {
      has_replied = sender->read_line(check) == "done\n";
    } catch (const StoppedError&) {
      has_replied = false;
    }
    sender->kill();
    if (has_replied) continue;
    warn("report.to: the process that sends to {} did not finish. The same command sends what is missing",
         choice_name(tracker));
  }
}

TrackedRun::TrackedRun(Trackers& trackers, const Config& config, const RunRecord& record, TrackedStart start)
    : trackers_(trackers), output_(real_path(config.output)) {
  if (trackers.job_.rank() != 0 || config.report.to.empty()) return;
  to_ = config.report.to;
  trackers.has_trained_ |= !start.is_idle;
  if (start.resumed_at < 0) {
    start.is_new_history |= !fs::exists(config.output / kMetricsFileName);
    // The trainer empties them too, but by then a sender may have read what an earlier launch left.
    for (const char* name : {kMetricsFileName, kSamplesFileName}) {
      if (fs::exists(config.output / name)) MetricsFile(config.output / name, 0);
    }
  }
  const Json launch = {{"output", output_},
                       {"sweep", trackers.sweep_},
                       {"settings", lasting_settings(config)},
                       {"recipe", recipe_of(config, record)},
                       {"resumed_at", start.resumed_at},
                       {"is_new_history", start.is_new_history},
                       {"is_idle", start.is_idle}};
  for (const Tracker tracker : to_) trackers.tell(tracker, {{"follow", launch}});
}

TrackedRun::~TrackedRun() {
  try {
    end(RunState::failed);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a run that has no end counts as failed
  }
}

void TrackedRun::end(RunState state) {
  for (const Tracker tracker : std::exchange(to_, {}))
    trackers_.tell(tracker, {{"end", output_}, {"state", choice_name(state)}});
}

}  // namespace upcast
