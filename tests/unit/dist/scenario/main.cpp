// dist_scenario ACTION VICTIM WAIT: some ranks ("1", "1,2" or "all") misbehave while the others wait in a
// collective.
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <csignal>
#include <thread>
#include <vector>

#include "dist/communicator.h"
#include "dist/device.h"

namespace {

using namespace std::chrono_literals;
using upcast::dist::Job;

constexpr auto kTimeout = 2s;

void act(Job& job, std::string_view action) {
  job.set_activity(fmt::format("about to {}", action));
  if (action == "fail") job.fail(2, "the data is bad");
  if (action == "fail-in-thread") std::thread([&job] { job.fail(3, "the disk is full"); }).join();
  if (action == "fail-in-own-words") job.fail(2, fmt::format("file {} is bad", job.rank()));
  if (action == "crash" || action == "freeze") {
    std::this_thread::sleep_for(1s);  // for a heartbeat to carry the activity
    std::ignore = std::raise(action == "crash" ? SIGKILL : SIGSTOP);
  }
  // mpirun continues a stopped rank just before it kills it, which must not complete the others' collective.
  if (action == "hang" || action == "freeze") std::this_thread::sleep_for(1h);
  if (action == "dawdle") std::this_thread::sleep_for(2 * kTimeout);
  if (action == "download") {
    const Job::LongWork work(job, "downloading");
    std::this_thread::sleep_for(2 * kTimeout);
  }
  for (int stage = 0; action == "compute" && stage < 20; ++stage) {
    job.set_activity("computing");
    std::this_thread::sleep_for(kTimeout / 10.0);
  }
}

void run(Job& job, std::string_view action, std::string_view victim, std::string_view wait) {
  const auto device = upcast::dist::open_device(job, upcast::dist::DeviceRequest::cpu);
  const auto group = make_world(job, device.device);
  const at::Tensor values = at::zeros({100});
  job.barrier();
  job.set_timeout(kTimeout);
  job.set_lockstep(wait == "lockstep");
  const bool is_victim =
      victim == "all" ||
      fmt::format(",{},", victim).find(fmt::format(",{},", job.rank())) != std::string::npos;
  if (is_victim) act(job, action);
  job.set_activity("waiting");
  if (wait == "tensor") {
    group->all_reduce(values)->wait();
  } else if (wait == "all-to-all") {
    const std::vector<int64_t> due(job.size(), 1);
    std::vector<int64_t> sent = due;
    const int64_t extra = is_victim && action == "miscount" ? 1 : 0;
    sent[0] += extra;
    group->all_to_all(at::zeros({job.size()}), due, at::zeros({job.size() + extra}), sent)->wait();
  } else {
    job.barrier();
  }
  fmt::print("rank {} of {} finished with {} threads\n", job.rank(), job.size(), device.threads);
  job.finish(action == "stop" ? 75 : 0);
}

}  // namespace

int main(int argc, char** argv) {
  Job job;
  try {
    if (argc != 4) job.fail(2, "usage: dist_scenario ACTION VICTIM tensor|all-to-all|host|lockstep");
    run(job, argv[1], argv[2], argv[3]);
  } catch (const std::exception& error) {
    job.fail(1, error.what());
  }
}
