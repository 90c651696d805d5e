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
    state.local_ranks.push_back(other.rank);
  }
  state.local_size = static_cast<int>(locals.size());
  const Neighbour previous = locals[(state.local_rank + state.local_size - 1) % state.local_size];
  state.watchdog = std::make_unique<Watchdog>(state.rank, std::move(hosts), previous, state.vitals);
}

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
