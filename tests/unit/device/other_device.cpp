// Linked into the program, this makes it run the reference kernels on a device that is not the CPU. It counts
// what would make a GPU's host wait, and prints the count at exit.
#include <cstdio>

#include "dist/choose_device.h"
#include "dist/host.h"
#include "tests/unit/device/host_backed_device.h"

namespace upcast {
namespace {

struct Installation {
  Installation() {
    host_backed::hooks().waited = [this] { ++host_waits; };
  }
  ~Installation() { std::fprintf(stderr, "host waits: %s\n", std::to_string(host_waits).c_str()); }

  int64_t host_waits = 0;
} installation;

}  // namespace

dist::DeviceInfo dist::choose_device(Job& job, DeviceRequest /*request*/) {
  return {.device = host_backed::kDevice,
          .name = Host().cpu_name(),
          .memory_bytes = Host().memory_bytes() / job.local_size()};
}

}  // namespace upcast
