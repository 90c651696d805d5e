#include "dist/job.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <utility>

#include "dist/backend.h"
#include "dist/ending.h"
#include "dist/host.h"
#include "dist/mpi_calls.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;

struct Launcher {
  const char* name;
  const char* size_variable;
  const char* rank_variable;
};

// The innermost comes first: mpirun inside a Slurm step inherits the step's variables.
constexpr std::array<Launcher, 4> kLaunchers{{
    {"Open MPI's mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
    {"A PMI launcher", "PMI_SIZE", "PMI_RANK"},
    {"torchrun", "LOCAL_WORLD_SIZE", "LOCAL_RANK"},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
}};

// Left alone, each process would train by itself, and all would write to one output.
[[noreturn]] void refuse_split_launch(const Launcher& launcher, int joined) {
  if (environment_integer(launcher.rank_variable).value_or(0) != 0) {
    std::this_thread::sleep_for(1s);  // or the launcher may kill rank 0 before it has printed
  } else {
    print_error(fmt::format(
        "{} started {} processes ({}), but this one joined an MPI world of {}. Use the mpirun of the MPI "
        "that Upcast was built with, or srun --mpi=pmix. To build with another MPI, run "
        "launch/setup --mpi DIR.",
        launcher.name, std::getenv(launcher.size_variable), launcher.size_variable, joined));
  }
  std::_Exit(1);
}

void start_mpi(Job::State& state) {
  // Our polling loops back off by themselves, and a yield inside MPI would hold mpi_mutex().
  setenv("OMPI_MCA_mpi_yield_when_idle", "0", 0);
  // On one host, probing for network cards only delays the start.
  const auto local_size = environment_integer("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (local_size && local_size == environment_integer("OMPI_COMM_WORLD_SIZE"))
    setenv("OMPI_MCA_pml", "ob1", 0);

  // Our calls are serialised. But asked for no more than that, Open MPI before 4.1.7 and 5.0.4 sets UCX up
  // for a single thread, and the watchdog is a second one.
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
  state.uses_mpi = true;
  if (provided < MPI_THREAD_SERIALIZED) {
    print_error("This MPI lacks MPI_THREAD_SERIALIZED. Build with another: launch/setup --mpi DIR.");
    leave(1);
  }
  call_mpi(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  call_mpi(MPI_Comm_rank, MPI_COMM_WORLD, &state.rank);
  call_mpi(MPI_Comm_size, MPI_COMM_WORLD, &state.size);
}

// Collective. Finds the ranks of this host, and starts the watchdog.
void meet(Job& job) {
  Job::State& state = job.state();
  std::error_code ignored;
  const std::string pid_space = std::filesystem::read_symlink("/proc/self/ns/pid", ignored);

  std::vector<std::string> hosts;
  std::vector<Neighbour> locals;
  for (const std::string& card : job.all_gather(fmt::format("{} {} {}", state.host, getpid(), pid_space))) {
    Neighbour other{.rank = static_cast<int>(hosts.size())};
    std::string its_space;
    std::istringstream(card) >> hosts.emplace_back() >> other.pid >> its_space;
    if (hosts.back() != state.host) continue;
    if (pid_space.empty() || its_space != pid_space) other.pid = 0;  // in another container
    if (other.rank == state.rank) state.local_rank = static_cast<int>(locals.size());
    locals.push_back(other);
  }
  state.local_size = static_cast<int>(locals.size());
  const Neighbour previous = locals[(state.local_rank + state.local_size - 1) % state.local_size];
  state.watchdog = std::make_unique<Watchdog>(state.rank, std::move(hosts), previous, state.vitals);
}

// Spans one host collective, for the watchdog.
class HostCollective {
 public:
  explicit HostCollective(Vitals& vitals) : vitals_(vitals) {
    ++vitals_.host_started;
    ++vitals_.progress;
  }
  ~HostCollective() { ++vitals_.host_finished; }

  template <class Function, class... Args>
  void run(Function function, Args... args) {
    MPI_Request request = MPI_REQUEST_NULL;
    call_mpi(function, args..., MPI_COMM_WORLD, &request);
    wait_for_all({&request, 1}, vitals_.progress);
  }

 private:
  Vitals& vitals_;
};

// The fixed-size header of a string: its length and first bytes. Most strings fit, and need one collective.
struct Opening {
  uint64_t length = 0;
  std::array<char, 120> text{};

  Opening() = default;
  explicit Opening(std::string_view whole) : length(whole.size()) { whole.copy(text.data(), text.size()); }

  // The string, with rest() still to be filled.
  std::string expand() const {
    std::string whole(text.data(), std::min<size_t>(length, text.size()));
    whole.resize(length);
    return whole;
  }
  template <class Char>
  static std::span<Char> rest(std::span<Char> whole) {
    return whole.subspan(std::min(whole.size(), sizeof text));
  }
};

}  // namespace

Job::Job() : state_(std::make_unique<State>()) {
  state_->host = host_name();
  const auto* launcher = std::ranges::find_if(
      kLaunchers, [](const Launcher& each) { return environment_integer(each.size_variable).has_value(); });
  const bool known = launcher != kLaunchers.end();
  const int64_t launched = known ? *environment_integer(launcher->size_variable) : 0;
  const bool has_pmix = std::getenv("PMIX_RANK") != nullptr;
  if (launched == 1 || (!known && !has_pmix)) return;
  if (!has_pmix && std::getenv("PMI_RANK") == nullptr) refuse_split_launch(*launcher, 1);

  const Deadline deadline(
      state_->vitals.timeout, 1,
      "The ranks did not all join within 10 minutes. Check the network between the hosts.");
  start_mpi(*state_);
  if (known && launched != size()) refuse_split_launch(*launcher, size());
  if (size() > 1) meet(*this);
}

Job::~Job() {
  // Without finish(), threads still use the state, and stopping them would mean waiting for other ranks.
  if (state_->uses_mpi || state_->nccl_transport) std::ignore = state_.release();
}

int Job::rank() const {
  return state_->rank;
}

int Job::size() const {
  return state_->size;
}

int Job::local_rank() const {
  return state_->local_rank;
}

int Job::local_size() const {
  return state_->local_size;
}

const std::string& Job::host() const {
  return state_->host;
}

std::string Job::description() const {
  const std::lock_guard lock(state_->vitals.activity_mutex);
  return describe_rank(rank(), host(), state_->vitals.activity);
}

void Job::barrier() {
  if (size() > 1) HostCollective(state_->vitals).run(MPI_Ibarrier);
}

std::string Job::broadcast(std::string_view from_rank_zero) {
  if (size() == 1) return std::string(from_rank_zero);
  HostCollective collective(state_->vitals);
  Opening opening(from_rank_zero);
  collective.run(MPI_Ibcast, &opening, int{sizeof opening}, MPI_BYTE, 0);
  std::string result = rank() == 0 ? std::string(from_rank_zero) : opening.expand();
  for (std::span<char> rest = Opening::rest<char>(result); !rest.empty();) {
    const size_t piece = std::min(rest.size(), size_t{4} << 20);
    collective.run(MPI_Ibcast, rest.data(), static_cast<int>(piece), MPI_BYTE, 0);
    rest = rest.subspan(piece);
  }
  return result;
}

std::vector<std::string> Job::all_gather(std::string_view mine) {
  if (size() == 1) return {std::string(mine)};
  HostCollective collective(state_->vitals);
  const Opening own(mine);
  std::vector<Opening> openings(size());
  collective.run(MPI_Iallgather, &own, int{sizeof own}, MPI_BYTE, openings.data(), int{sizeof own}, MPI_BYTE);

  std::vector<std::string> all(size());
  std::vector<Send> sends;
  std::vector<Receive> receives;
  all[rank()] = mine;
  for (int distance = 1; distance < size(); ++distance) {
    const int peer = (rank() + distance) % size();
    all[peer] = openings[peer].expand();
    sends.push_back({peer, std::as_bytes(Opening::rest<const char>(mine))});
    receives.push_back({peer, std::as_writable_bytes(Opening::rest<char>(all[peer]))});
  }
  exchange(sends, receives, kHostTag, state_->vitals.progress);
  return all;
}

std::vector<std::string> Job::all_gather_on_host(std::string_view mine) {
  const std::string prefix = host() + ' ';
  std::vector<std::string> local;
  for (const std::string& entry : all_gather(prefix + std::string(mine))) {
    if (entry.starts_with(prefix)) local.push_back(entry.substr(prefix.size()));
  }
  return local;
}

void Job::set_timeout(std::chrono::milliseconds timeout) {
  // Time that passed under a longer limit does not count against this one.
  ++state_->vitals.progress;
  state_->vitals.timeout = timeout;
}

void Job::set_activity(std::string_view activity) {
  const std::lock_guard lock(state_->vitals.activity_mutex);
  state_->vitals.activity = activity;
  ++state_->vitals.progress;
}

void Job::set_lockstep(bool on) {
  state_->vitals.lockstep = on;
  ++state_->vitals.progress;
}

void Job::discount_collectives(int count) {
  state_->vitals.discounted += count;
}

Job::LongWork::LongWork(Job& job, std::string_view activity) : job_(job) {
  ++job_.state().vitals.long_work;
  job_.set_activity(activity);
}

Job::LongWork::~LongWork() {
  ++job_.state().vitals.progress;
  --job_.state().vitals.long_work;
}

void Job::fail(int status, std::string_view message) {
  if (state_->watchdog) {
    state_->watchdog->report(status, std::string(message));
    // The watchdog ends the process well before this, unless MPI itself is stuck.
    std::this_thread::sleep_for(20s);
    print_error(fmt::format("rank {} on {}: {}", rank(), host(), message));
  } else {
    print_error(message);
  }
  leave(status);
}

void Job::finish(int status) {
  set_lockstep(false);
  std::fflush(stdout);
  barrier();
  set_activity("shutting down");
  set_lockstep(true);
  for (std::unique_ptr<Transport>* transport : {&state_->mpi_transport, &state_->nccl_transport}) {
    if (*transport) (*transport)->close();
    transport->reset();
  }
  barrier();
  if (state_->watchdog) state_->watchdog->close();
  state_->watchdog.reset();
  if (std::exchange(state_->uses_mpi, false)) {
    const Deadline deadline(
        state_->vitals.timeout, 1,
        fmt::format("rank {} on {}: the work is done, but MPI did not shut down.", rank(), host()));
    call_mpi(MPI_Finalize);
  }
  if (status != 0) leave(status);
}

}  // namespace upcast::dist
