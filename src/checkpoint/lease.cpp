// Each job writes a claim under a name of its own, and then looks for others. Of two jobs, at least one
// therefore sees the other, with no lock and no exclusive create. Only the claim of a dead job is ever
// removed by another.
#include "src/checkpoint/lease.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <fstream>
#include <mutex>
#include <sstream>
#include <thread>

#include "dist/host.h"
#include "src/checkpoint/together.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "src/support/log.h"

namespace upcast {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::string_view kClaimPrefix = ".lease-";

std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// Process ids mean the same only within one boot of one kernel, and one container.
std::string process_space() {
  std::error_code ignored;
  return fmt::format("{}/{}/{}", dist::host_name(), first_line("/proc/sys/kernel/random/boot_id"),
                     fs::read_symlink("/proc/self/ns/pid", ignored).string());
}

// Tells a process from a later one with its id. "ended" for a zombie; "unknown" if it cannot be seen.
std::string start_time(pid_t pid) {
  const std::string stat = first_line(fmt::format("/proc/{}/stat", pid));
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string value = "unknown";
  for (int field = 3; field <= 22 && fields >> value; ++field) {
    if (field == 3 && value == "Z") return "ended";
  }
  return value;
}

// One line of text. The beat has a fixed width, so it is rewritten in place, even on a full disk.
struct Claim {
  int64_t beat = 0;
  std::string host;
  pid_t pid = 0;
  std::string started;
  std::string space;

  std::string text() const { return fmt::format("{:012} {} {} {} {}\n", beat, host, pid, started, space); }

  static Claim read(const fs::path& path) {
    Claim claim;
    std::istringstream(first_line(path)) >> claim.beat >> claim.host >> claim.pid >> claim.started >>
        claim.space;
    return claim;
  }

  bool process_has_ended() const {
    if (::kill(pid, 0) != 0 && errno == ESRCH) return true;
    const std::string now = start_time(pid);
    return now != started && now != "unknown";
  }
};

// Returns once the claim at `path` is gone. A live job has `grace` to leave, as a killed one's last rank may
// need.
void outlast(const fs::path& path, std::chrono::milliseconds grace, std::chrono::milliseconds patience) {
  const Clock::time_point start = Clock::now();
  const Claim first = Claim::read(path);
  const bool local = first.pid > 0 && first.space == process_space();
  if (!local)
    info("{} was in use on {}. Waiting to see whether it still is", path.parent_path().string(), first.host);
  for (; fs::exists(path); std::this_thread::sleep_for(50ms)) {
    const bool alive = local ? !first.process_has_ended() : Claim::read(path).beat > first.beat;
    const Clock::duration waited = Clock::now() - start;
    if (alive && waited > grace) {
      throw InputError(
          "{} is in use by another job: process {} on {}. Stop that job, or choose another output",
          path.parent_path().string(), first.pid, first.host);
    }
    if (!alive && (local || waited > patience)) fs::remove(path);
  }
}

}  // namespace

class OutputLease::Holder {
 public:
  Holder(const fs::path& output, std::chrono::milliseconds interval)
      : path_(output / fmt::format("{}{:016x}-{}", kClaimPrefix,
                                   std::chrono::system_clock::now().time_since_epoch().count(),
                                   unique_token())),
        claim_{0, dist::host_name(), ::getpid(), start_time(::getpid()), process_space()} {
    write_file_atomically(path_, claim_.text());
    heart_ = std::jthread([this, interval](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any timer;
      while (!timer.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) beat();
    });
  }

  ~Holder() {
    heart_ = {};
    ::unlink(path_.c_str());
  }

  const fs::path& path() const { return path_; }

 private:
  // Opened anew each time, because NFS shows a write to other hosts on closing. It is never created again: a
  // claim that was taken away stays away, and check() finds that out.
  void beat() {
    const int descriptor = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    ++claim_.beat;
    const std::string text = claim_.text();
    [[maybe_unused]] const ssize_t written =
        ::write(descriptor, text.data(), text.size());  // the next may succeed
    ::close(descriptor);
  }

  fs::path path_;
  Claim claim_;
  std::jthread heart_;
};

OutputLease::OutputLease(dist::Job& job, const fs::path& output, std::chrono::milliseconds patience)
    : output_(output) {
  const dist::Job::LongWork work(job, "claiming the output folder");
  const fs::path claim = on_rank_zero(job, [&] {
    make_folders(output);
    holder_ = std::make_unique<Holder>(output, patience / 20);
    for (const auto& entry : fs::directory_iterator(output)) {
      if (!entry.path().filename().string().starts_with(kClaimPrefix) || entry.path() == holder_->path())
        continue;
      // Names sort by time. Of two jobs that start together, the later gives up first.
      outlast(entry.path(), entry.path() < holder_->path() ? patience / 10 : patience / 4, patience);
    }
    return holder_->path().string();
  });
  together(job, [&] {
    // A network file system may need a moment to show a new file.
    for (const auto deadline = Clock::now() + 3 * patience; !fs::exists(claim);
         std::this_thread::sleep_for(50ms)) {
      if (Clock::now() < deadline) continue;
      throw InputError(
          "rank {} on {} does not see the folder {} that rank 0 writes. The output must be on a file "
          "system that all hosts share",
          job.rank(), dist::host_name(), output.string());
    }
    const fs::path probe = output / (".probe-" + unique_token());
    write_file(probe, "probe");
    fs::remove(probe);
    return "";
  });
}

OutputLease::~OutputLease() = default;

void OutputLease::check() const {
  if (!holder_ || fs::exists(holder_->path())) return;
  throw SystemError(
      "this job no longer holds {}: the folder was removed, or another job took it over while this "
      "one was silent",
      output_.string());
}

}  // namespace upcast
