// Each job writes a claim file under a unique name, and then looks for other jobs' claims. Of two racing
// jobs, at least one therefore sees the other, with no lock and no exclusive create. A job removes another
// job's claim only if that job is dead.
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
#include "dist/together.h"
#include "src/checkpoint/manifest.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "src/support/log.h"

namespace upcast {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A lease is identified by the common prefix of its claim files' paths.
fs::path lease_of_output(const fs::path& output) {
  return output / ".lease-";
}

fs::path lease_of_path(const fs::path& path) {
  return path.parent_path() / fmt::format(".{}.lease-", path.filename().string());
}

std::vector<fs::path> starting_with(const fs::path& prefix) {
  std::vector<fs::path> paths;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(prefix.parent_path(), absent)) {
    if (entry.path().filename().string().starts_with(prefix.filename().string()))
      paths.push_back(entry.path());
  }
  return paths;
}

std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// Identifies the host, boot and PID namespace. Process ids can be compared only if all three are equal.
std::string process_space() {
  std::error_code ignored;
  return fmt::format("{}/{}/{}", dist::host_name(), first_line("/proc/sys/kernel/random/boot_id"),
                     fs::read_symlink("/proc/self/ns/pid", ignored).string());
}

// The process's start time, which detects a reused id. "ended" for a zombie; "unknown" if it cannot be read.
std::string start_time(pid_t pid) {
  const std::string stat = first_line(fmt::format("/proc/{}/stat", pid));
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string value = "unknown";
  for (int field = 3; field <= 22 && fields >> value; ++field) {
    if (field == 3 && value == "Z") return "ended";
  }
  return value;
}

// A claim file is one line. The heartbeat counter has a fixed width, so that the file can be rewritten in
// place, even on a full disk.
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

// Waits until the claim at `path` is gone, deleting it if its job is dead. Returns the claim instead if its
// job is still alive after `grace`, which gives the last rank of a killed job time to exit.
std::optional<Claim> outlast(const fs::path& path, std::chrono::milliseconds grace,
                             std::chrono::milliseconds patience) {
  const Clock::time_point start = Clock::now();
  Claim first = Claim::read(path);
  const bool local = first.pid > 0 && first.space == process_space();
  if (!local && first.pid > 0)
    info("{} was in use on {}. Waiting to see whether it still is", path.parent_path().string(), first.host);
  for (; fs::exists(path); std::this_thread::sleep_for(50ms)) {
    const bool alive = local ? !first.process_has_ended() : Claim::read(path).beat > first.beat;
    const Clock::duration waited = Clock::now() - start;
    if (alive && waited >= grace) return first;
    if (!alive && (local || waited > patience)) fs::remove(path);
  }
  return std::nullopt;
}

// The claim of a live job on `lease`, if there is one besides `own`.
std::optional<Claim> other_holder(const fs::path& lease, const fs::path& own,
                                  std::chrono::milliseconds patience) {
  for (const fs::path& claim : starting_with(lease)) {
    if (claim == own) continue;
    // Names sort by time. Of two jobs that start together, the later gives up first.
    const bool is_later = !own.empty() && claim > own;
    if (auto holder = outlast(claim, is_later ? patience / 4 : patience / 10, patience)) return holder;
  }
  return std::nullopt;
}

// Removes `leftovers`, unless a live job holds `lease`, in which case it returns that job's claim. The caller
// lists the leftovers before the claims are read, and a job claims before it writes, so none of them can
// belong to a job that has only just started.
std::optional<Claim> clean_up(std::vector<fs::path> leftovers, const fs::path& lease,
                              std::chrono::milliseconds patience) {
  if (auto holder = other_holder(lease, {}, patience)) return holder;
  std::error_code ignored;
  // A claim's own temporary file exists before its job holds the lease, so remove it only if it is stale.
  for (const fs::path& claim : starting_with(lease.parent_path() / ("." + lease.filename().string()))) {
    const Claim writer = Claim::read(claim);
    const bool has_ended = writer.pid > 0 && writer.space == process_space() && writer.process_has_ended();
    if (has_ended || fs::file_time_type::clock::now() - fs::last_write_time(claim, ignored) > patience)
      leftovers.push_back(claim);
  }
  for (const fs::path& path : leftovers) fs::remove_all(path, ignored);
  return std::nullopt;
}

}  // namespace

// This process's claim, with its heartbeat.
class LeaseFile {
 public:
  LeaseFile(const fs::path& lease, std::chrono::milliseconds interval)
      : path_(fmt::format("{}{:016x}-{}", lease.string(),
                          std::chrono::system_clock::now().time_since_epoch().count(), unique_token())),
        claim_{0, dist::host_name(), ::getpid(), start_time(::getpid()), process_space()} {
    write_file_atomically(path_, claim_.text());
    heart_ = std::jthread([this, interval](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any timer;
      while (!timer.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) beat();
    });
  }

  ~LeaseFile() {
    heart_ = {};
    ::unlink(path_.c_str());
  }

  const fs::path& path() const { return path_; }

 private:
  // The file is reopened for each heartbeat, because NFS shows a write to other hosts only on closing. It is
  // never recreated: if another job has deleted the claim, check() must find it missing.
  void beat() {
    const int descriptor = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    ++claim_.beat;
    const std::string text = claim_.text();
    [[maybe_unused]] const ssize_t written =
        ::write(descriptor, text.data(), text.size());  // the next beat retries
    ::close(descriptor);
  }

  fs::path path_;
  Claim claim_;
  std::jthread heart_;
};

OutputLease::OutputLease(dist::Job& job, const fs::path& output, const std::vector<fs::path>& written,
                         std::chrono::milliseconds patience)
    : output_(output) {
  const dist::Job::LongWork work(job, "claiming the output folder");
  const fs::path claim = dist::on_rank_zero(job, [&] {
    const auto refuse = [&](const std::optional<Claim>& other) {
      if (!other) return;
      throw InputError(
          "{} is in use by another job: process {} on {}. Stop that job, or choose another output",
          output.string(), other->pid, other->host);
    };
    std::vector<fs::path> leftovers = starting_with(checkpoints_folder(output) / ".step-");
    std::ranges::move(starting_with(output / ".probe-"), std::back_inserter(leftovers));
    std::vector<std::vector<fs::path>> partials;
    partials.reserve(written.size());
    for (const fs::path& path : written) partials.push_back(partials_of(real_path(path)));
    const fs::path lease = lease_of_output(output);
    refuse(clean_up(leftovers, lease, patience));
    for (size_t i = 0; i < written.size(); ++i)
      clean_up(partials[i], lease_of_path(real_path(written[i])), patience);

    make_folders(output);
    holder_ = std::make_unique<LeaseFile>(lease, patience / 20);
    refuse(other_holder(lease, holder_->path(), patience));
    return holder_->path().string();
  });
  dist::together(job, [&] {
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
      "this job no longer holds {}: the folder was removed, "
      "or another job took it over while this one was silent",
      output_.string());
}

bool has_lease(const fs::path& output) {
  return !starting_with(lease_of_output(output)).empty();
}

WriteLease::WriteLease(const fs::path& path, const std::function<void()>& waiting) {
  const fs::path real = real_path(path);
  const fs::path lease = lease_of_path(real);
  make_folders(real.parent_path());
  for (bool first = true;; first = false) {
    std::optional<Claim> other = clean_up(partials_of(real), lease, kLeasePatience);
    if (!other) {
      holder_ = std::make_unique<LeaseFile>(lease, kLeasePatience / 20);
      other = other_holder(lease, holder_->path(), kLeasePatience);
      if (!other) return;
      holder_.reset();
    }
    if (first)
      info("Waiting for process {} on {}, which is writing {}", other->pid, other->host, path.string());
    if (waiting) waiting();
  }
}

WriteLease::~WriteLease() = default;

}  // namespace upcast
