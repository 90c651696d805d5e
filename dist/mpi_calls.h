// MPI as the rest of dist/ uses it: nonblocking calls, one thread at a time, and waits that do not spin.
#pragma once

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <span>

namespace upcast::dist {

// Everything is sent on MPI_COMM_WORLD, because making another communicator is a blocking call.
enum Tag : int { kWatchdogTag, kHostTag, kTensorTag };

std::mutex& mpi_mutex();
void check_mpi(int code);

// Calls an MPI function that does not block, and throws if it fails.
template <class Function, class... Args>
void call_mpi(Function function, Args... args) {
  const std::lock_guard lock(mpi_mutex());
  check_mpi(function(args...));
}

// Paces a polling loop: it yields at first, then sleeps for a small share of the time waited so far.
class Backoff {
 public:
  void pause() const;
  void reset() { start_ = std::chrono::steady_clock::now(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Adds to `progress` whenever a request completes.
void wait_for_all(std::span<MPI_Request> requests, std::atomic<uint64_t>& progress);

struct Send {
  int peer;
  std::span<const std::byte> bytes;
};
struct Receive {
  int peer;
  std::span<std::byte> bytes;
};

// Carries out transfers of any length, and returns when all are done. Two ranks list the transfers between
// them in the same order. Up to 1 MiB, a receive may be longer than its send, unless that is empty.
void exchange(std::span<const Send> sends, std::span<const Receive> receives, Tag tag,
              std::atomic<uint64_t>& progress);

}  // namespace upcast::dist
