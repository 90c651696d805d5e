#include "dist/ending.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "dist/mpi_calls.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;

std::mutex leaving_mutex;
std::function<void()> leaving_action;

// Open MPI 4's mpirun prints two banners when a rank exits with a status, and none when it calls MPI_Abort.
// That call's own banner obeys a switch in the calling process. Set from the start, through the environment,
// the switch would also hide the reasons why MPI could not start. Other launchers lose the status on an
// abort.
bool* quiet_switch() {
  return static_cast<bool*>(dlsym(RTLD_DEFAULT, "orte_execute_quiet"));
}

}  // namespace

void print_error(std::string_view message) {
  static std::atomic_flag printed;
  if (printed.test_and_set()) return;
  const std::string line = fmt::format("error: {}\n", message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

Deadline::Deadline(std::chrono::milliseconds limit, int status, std::string message)
    : thread_([limit, status, message = std::move(message), met = met_.get_future()] {
        if (met.wait_for(limit) == std::future_status::ready) return;
        if (!message.empty()) print_error(message);
        std::_Exit(status);
      }) {}

Deadline::~Deadline() {
  met_.set_value();
  thread_.join();
}

void before_leaving(std::function<void()> action) {
  const std::lock_guard lock(leaving_mutex);
  leaving_action = std::move(action);
}

bool leaves_quietly() {
  int started = 0;
  int finished = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finished);
  return started != 0 && finished == 0 && quiet_switch() != nullptr &&
         std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
}

void leave(int status, Role role) {
  const Deadline deadline(8s, status);
  const std::lock_guard lock(leaving_mutex);
  std::fflush(stdout);
  if (leaving_action) leaving_action();
  if (leaves_quietly()) {
    std::ignore = std::signal(SIGTERM, SIG_DFL);  // how mpirun ends the ranks
    if (role == Role::follower) std::this_thread::sleep_for(3s);
    const std::lock_guard no_other_call(mpi_mutex());
    *quiet_switch() = true;
    MPI_Abort(MPI_COMM_WORLD, status);
  }
  std::_Exit(status);
}

}  // namespace upcast::dist
