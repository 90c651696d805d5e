// A child that runs a module of the Python package. It is defined in python.cpp.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <string_view>

namespace upcast {

// Its stdin and stdout are one socket. It must stop when our end closes, however this process ends.
class PythonProcess {
 public:
  // In its own session it has no terminal, and stop signals do not reach it.
  enum class Session { kShared, kOwn };

  // Calls main() of `module`. Throws SystemError if Python cannot be started.
  explicit PythonProcess(std::string_view module, Session session = Session::kShared);
  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;
  ~PythonProcess();  // closes the socket, and waits

  void write(std::string_view request) const;
  // Returns the next line, or less if the child has died, which its status then explains. `check` is called
  // while waiting, and may throw.
  std::string read_line(const std::function<void()>& check) const;

  // In its own session, with the processes that it has started.
  void kill() const;
  int wait();

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
  bool has_own_session_ = false;
};

}  // namespace upcast
