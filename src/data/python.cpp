#include "src/data/python.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "src/data/python_process.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/support/signals.h"

namespace upcast {
namespace {

fs::path program_folder() {
  return fs::read_symlink("/proc/self/exe").parent_path();
}

// share/upcast lies beside a built program, and beside the folder of an installed one (cmake/Install.cmake).
fs::path share_folder() {
  const fs::path built = program_folder() / "share/upcast";
  return fs::exists(built) ? built : program_folder().parent_path() / "share/upcast";
}

// The folder that holds the Python package: share/upcast/python, or where pip has put it.
fs::path packages_folder() {
  std::vector<fs::path> folders = {share_folder() / "python"};
  std::error_code ignored;
  for (const auto& python : fs::directory_iterator(program_folder().parent_path() / "lib", ignored)) {
    if (!python.path().filename().string().starts_with("python3")) continue;
    for (const char* name : {"site-packages", "dist-packages"}) folders.push_back(python.path() / name);
  }
  for (const fs::path& folder : folders) {
    if (fs::is_regular_file(folder / "upcast/data/__main__.py", ignored)) return folder;
  }
  throw SystemError("This copy of Upcast is incomplete: {} is missing. Install it again.",
                    (folders.front() / "upcast/data").string());
}

std::string interpreter() {
  if (const char* chosen = std::getenv("UPCAST_PYTHON"); chosen && *chosen) return chosen;
  const fs::path file = share_folder() / "interpreter";
  std::string path;
  if (!std::getline(std::ifstream(file), path) || path.empty()) {
    throw SystemError(
        "{} does not name a Python. Install Upcast again, or set UPCAST_PYTHON to an interpreter.",
        file.string());
  }
  return program_folder() / path;  // an absolute path replaces the folder
}

// Calls main() of `module`. It removes the working directory from sys.path, where a user's json.py or
// tokenizers/ would shadow real modules. Only `upcast` is taken from the package's folder, since what lies
// beside it may be for another interpreter.
std::vector<std::string> command_for(std::string_view module) {
  return {interpreter(),
          "-X",
          "utf8",
          "-c",
          fmt::format("import sys; sys.path = [sys.argv.pop(1), *filter(None, sys.path)]; "
                      "import upcast; del sys.path[0]; from {} import main; main()",
                      module),
          packages_folder()};
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> child_environment() {
  std::vector<std::string> variables;
  for (char** variable = environ; *variable; ++variable) variables.emplace_back(*variable);
  const auto by_default = [&](const char* name) {
    if (!std::getenv(name)) variables.push_back(fmt::format("{}=1", name));
  };
  by_default("OPENBLAS_NUM_THREADS");  // NumPy would start a thread for every core, and use none
  if (terminal_columns() == 0) by_default("HF_HUB_DISABLE_PROGRESS_BARS");
  return variables;
}

// Throws the error for an interpreter that exited with the wait status `status` before it replied.
[[noreturn]] void throw_ended(int status) {
  // A launcher signals a rank's children too. If a shell script wraps Python, it exits with 128 + the signal.
  const int ended_by = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
  if (ended_by == SIGUSR1 || ended_by == SIGTERM || ended_by == SIGINT)
    throw StoppedError("a signal stopped the job while it fetched or prepared its files. Run it again.");
  if (WIFSIGNALED(status)) {
    throw SystemError("{} was ended by signal {} ({}) while it prepared the data.", interpreter(),
                      WTERMSIG(status), strsignal(WTERMSIG(status)));
  }
  throw SystemError("{} stopped with status {} while it prepared the data.", interpreter(),
                    WEXITSTATUS(status));
}

}  // namespace

PythonProcess::PythonProcess(std::string_view module, Session session) {
  std::vector<std::string> command = command_for(module);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw SystemError("Cannot start Python: {}.", std::strerror(errno));
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t blocked;
  sigemptyset(&blocked);
  has_own_session_ = session == Session::kOwn;
  // Slurm signals every process of a job, whatever its session.
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) {
    if (has_own_session_) sigaddset(&blocked, signal);
  }
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(
      &attributes, has_own_session_ ? POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID : POSIX_SPAWN_SETSIGMASK);

  std::vector<std::string> environment = child_environment();
  const int error = posix_spawnp(&pid_, command[0].c_str(), &actions, &attributes, c_strings(command).data(),
                                 c_strings(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) {
    close(ends[0]);
    throw SystemError(
        "Cannot start {}: {}. Preparing data and reaching the Hub need Python. Run launch/setup, or set "
        "UPCAST_PYTHON to an interpreter.",
        command[0], std::strerror(error));
  }
  socket_ = ends[0];
}

PythonProcess::~PythonProcess() {
  close(socket_);
  if (pid_ != 0) wait();
}

void PythonProcess::write(std::string_view request) const {
  while (!request.empty()) {
    const ssize_t sent = send(socket_, request.data(), request.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) break;
    if (sent > 0) request.remove_prefix(sent);
  }
}

std::string PythonProcess::read_line(const std::function<void()>& check) const {
  constexpr int kCheckEveryMs = 100;
  std::string reply;
  std::array<char, 4096> buffer{};
  while (!reply.ends_with('\n')) {
    check();
    pollfd readable{.fd = socket_, .events = POLLIN};
    if (poll(&readable, 1, kCheckEveryMs) <= 0) continue;
    const ssize_t received = read(socket_, buffer.data(), buffer.size());
    if (received > 0) {
      reply.append(buffer.data(), received);
    } else if (received == 0 || errno != EINTR) {
      break;
    }
  }
  return reply;
}

void PythonProcess::kill() const {
  ::kill(has_own_session_ ? -pid_ : pid_, SIGKILL);
}

int PythonProcess::wait() {
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) continue;
  pid_ = 0;
  return status;
}

std::string python_package_hash() {
  std::set<fs::path> source;
  for (const auto& file : fs::directory_iterator(packages_folder() / "upcast/data")) {
    if (file.path().extension() == ".py") source.insert(file.path());
  }
  Hasher hasher;
  for (const fs::path& file : source) hasher.add(hash_file(file));
  return hasher.hex();
}

void become_python(std::string_view module, std::span<const std::string> arguments) {
  std::vector<std::string> command = command_for(module);
  command.insert(command.end(), arguments.begin(), arguments.end());
  setenv("UPCAST_PROGRAM", fs::read_symlink("/proc/self/exe").c_str(), /*replace=*/1);
  execvp(command[0].c_str(), c_strings(command).data());
  throw SystemError("Cannot start {}: {}. Run launch/setup, or set UPCAST_PYTHON to an interpreter.",
                    command[0], std::strerror(errno));
}

Python::Python(std::optional<std::chrono::milliseconds> time_limit) : time_limit_(time_limit) {}

Python::~Python() = default;

Json Python::run(const Json& request, OnStop on_stop) {
  if (is_waiting_) receive(on_stop);
  begin(request);
  return receive(on_stop);
}

void Python::begin(const Json& request) {
  if (is_waiting_) receive(OnStop::kThrow);
  std::string line;
  try {
    line = request.dump() + "\n";
  } catch (const Json::type_error& error) {
    throw InputError("A path or a setting under model or data is not UTF-8 ({}). Rename it.", error.what());
  }
  if (!child_) child_ = std::make_unique<PythonProcess>("upcast.data.__main__");
  child_->write(line);
  is_waiting_ = true;
}

Json Python::receive(OnStop on_stop) {
  is_waiting_ = false;
  // Allow each request five seconds even past train.time_limit, or a run with a very short limit could never
  // prepare its data and take a step.
  const auto patient_until = time_running() + std::chrono::seconds(5);
  const auto check = [&] {
    if (on_stop == OnStop::kFinish) return;
    obey_stop_signal();
    if (time_limit_ && time_running() >= *time_limit_ && time_running() >= patient_until) {
      throw StoppedError(
          "train.time_limit stopped the job while it prepared its data. `upcast prepare` does that work "
          "beforehand, without a limit.");
    }
  };
  Json reply;
  try {
    reply = Json::parse(child_->read_line(check), nullptr, /*allow_exceptions=*/false);
  } catch (const StoppedError&) {
    std::exchange(child_, nullptr)->kill();
    throw;
  }
  if (!reply.is_object()) throw_ended(std::exchange(child_, nullptr)->wait());
  if (!reply.contains("error")) return std::move(reply.at("result"));
  const auto message = reply.at("error").get<std::string>();
  if (reply.at("bad_input").get<bool>()) throw InputError("{}", message);
  throw SystemError("{}", message);
}

}  // namespace upcast
