// The thread that notices a dead, silent or stuck rank, and that ends the job with one message.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace upcast::dist {

// What a rank's other threads tell its watchdog.
struct Vitals {
  std::atomic<std::chrono::milliseconds> timeout{std::chrono::minutes(10)};
  std::atomic<uint64_t> progress = 0;  // only rises, and only its changes matter
  std::atomic<uint64_t> tensor_started = 0;
  std::atomic<uint64_t> tensor_finished = 0;
  std::atomic<uint64_t> host_started = 0;
  std::atomic<uint64_t> host_finished = 0;
  std::atomic<uint64_t> discounted = 0;  // of the tensor collectives
  std::atomic<bool> lockstep = false;
  std::atomic<int> long_work = 0;

  std::mutex activity_mutex;
  std::string activity = "starting";

  void start_tensor_collective() {
    ++tensor_started;
    ++progress;
  }
  void finish_tensor_collective() {
    ++tensor_finished;
    ++progress;
  }
};

// "rank R on HOST (ACTIVITY)", as error messages name a rank.
std::string describe_rank(int rank, std::string_view host, std::string_view activity);

// A process on this host, whose death can be seen at once.
struct Neighbour {
  int rank = -1;
  pid_t pid = 0;
};

// A rank exchanges heartbeats with its parent and children in a tree, and sends them to the rank whose
// Neighbour it is. It reports trouble to rank 0, which decides when the job has failed and prints the error.
// If rank 0 itself is lost, the lowest surviving rank prints it.
class Watchdog {
 public:
  Watchdog(int rank, std::vector<std::string> hosts, Neighbour neighbour, Vitals& vitals);
  ~Watchdog();

  // Hands over this rank's failure, from any thread. The watchdog then ends the process.
  void report(int status, std::string message);
  // Collective. Returns when the thread has ended and no heartbeat is left in flight.
  void close();

 private:
  class Thread;
  std::unique_ptr<Thread> thread_;
};

}  // namespace upcast::dist
