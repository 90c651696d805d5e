// upcast doctor: shows what each rank runs on, and tries the collectives that training depends on.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <set>

#include "dist/mesh.h"
#include "src/cli/commands.h"
#include "src/config/config.h"
#include "src/engine/platform.h"
#include "src/formats/hdf5.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// Large enough to reach the links' full speed, and about the size of a unit that is gathered.
constexpr int64_t kGpuBytes = int64_t{256} << 20;
constexpr int64_t kCpuBytes = int64_t{16} << 20;
constexpr int kRepeats = 5;

void report_ranks(dist::Job& job, const dist::DeviceInfo& device) {
  const std::vector<std::string> places =
      job.all_gather(fmt::format("rank {} on {}: {} ({}), {} thread(s)", job.rank(), job.host(),
                                 device.device.str(), device.name, device.threads));
  const std::vector<std::string> versions =
      job.all_gather(dist::library_versions() + ", HDF5 " + hdf5_version());
  if (job.rank() != 0) return;
  for (int rank = 0; rank < job.size(); ++rank) fmt::print("{}\n  {}\n", places[rank], versions[rank]);
  fmt::print("memory for each rank: at least {}\n", human_bytes(device.memory_bytes));
  if (std::set(versions.begin(), versions.end()).size() > 1)
    warn("the ranks have different library versions.");
}

// The ranks per host, if every host has the same number and they are consecutive. Otherwise 0.
int ranks_per_host(dist::Job& job) {
  const std::vector<std::string> hosts = job.all_gather(job.host());
  const int count = static_cast<int>(std::ranges::count(hosts, hosts[0]));
  bool regular =
      job.size() % count == 0 && std::ssize(std::set(hosts.begin(), hosts.end())) == job.size() / count;
  for (int rank = 0; rank < job.size(); ++rank) regular &= hosts[rank] == hosts[rank - rank % count];
  if (!regular) {
    warn("hosts have unequal numbers of ranks, or not consecutive ones, so shard groups will span hosts.");
  }
  return regular ? count : 0;
}

int64_t trial_bytes(at::Device device) {
  return device.is_cuda() ? kGpuBytes : kCpuBytes;
}

void require_correct(bool correct, std::string_view title) {
  if (!correct) throw SystemError("{} gave wrong values. Do not train on these hosts.", title);
}

// Checks and times the collectives in which all ranks send equally much.
class Trial {
 public:
  Trial(dist::Job& job, at::Device device, dist::Communicator& group) : job_(job), group_(group) {
    const int64_t count = trial_bytes(device) / int64_t{sizeof(float)} / group.size();
    // Small whole numbers, so that sums are exact in any order.
    pattern_ = at::arange(count, at::TensorOptions(at::kInt).device(device)).remainder(1021).to(at::kFloat);
    all_ = at::empty({group.size(), count}, pattern_.options());
  }

  void all_gather() {
    const at::Tensor mine = pattern_.add(group_.rank());
    const auto correct = [&] {
      const at::Tensor members = at::arange(group_.size(), pattern_.options()).unsqueeze(1);
      return all_.equal(pattern_.add(members));
    };
    run("all-gather", 1, [&] { group_.all_gather(all_, mine)->wait(); }, correct);
  }

  void all_reduce() {
    const int64_t size = group_.size();
    all_.copy_(pattern_.add(group_.rank()));
    const auto correct = [&] {
      return all_.equal(pattern_.mul(size).add(size * (size - 1) / 2).expand_as(all_));
    };
    run("all-reduce", 2, [&] { group_.all_reduce(all_)->wait(); }, correct);
  }

 private:
  // Checks and times `collective`. For the bandwidth, a rank is counted as receiving the other ranks' share
  // of the tensor `passes` times: once in an all-gather, and twice in an all-reduce.
  void run(std::string_view name, int passes, const std::function<void()>& collective,
           const std::function<bool()>& correct) {
    const int size = group_.size();
    const std::string title = fmt::format("{} of {} over {} rank(s)", name, human_bytes(all_.nbytes()), size);
    job_.set_activity(title);
    collective();
    require_correct(correct(), title);

    job_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < kRepeats; ++repeat) collective();
    group_.synchronize();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    double slowest = 0;
    for (const std::string& seconds : job_.all_gather(fmt::to_string(elapsed.count() / kRepeats))) {
      slowest = std::max(slowest, std::stod(seconds));
    }
    if (job_.rank() != 0) return;
    const double received = static_cast<double>(all_.nbytes()) * passes * (size - 1) / size;
    fmt::print("{}: correct{}\n", title,
               size == 1 ? ""
                         : fmt::format(", {:.1f} ms, {:.2f} GB/s into each rank", slowest * 1e3,
                                       received / slowest / 1e9));
  }

  dist::Job& job_;
  dist::Communicator& group_;
  at::Tensor pattern_;  // [count]
  at::Tensor all_;      // [ranks, count]
};

// Pairs of ranks exchange parts of three sizes, so there is no rate to report. The first exchange opens every
// link in both directions, and in the second some parts are empty.
void try_all_to_all(dist::Job& job, at::Device device, dist::Mesh& mesh, dist::Axis axis) {
  constexpr int64_t kWidth = 128;
  dist::Communicator& group = mesh.group(axis);
  const dist::RankList members = mesh.shape().group(axis, job.rank());
  const int stride = group.size() > 1 ? members[1] - members[0] : 1;
  const std::string title = fmt::format("all-to-all of uneven parts among {} rank(s){}", group.size(),
                                        stride > 1 ? fmt::format(", {} apart", stride) : "");
  job.set_activity(title);

  const int64_t share = trial_bytes(device) / (kWidth * int64_t{sizeof(int64_t)}) / group.size();
  // [rows, kWidth]. Each value names its sender, its receiver and its position.
  const auto part = [&](int from, int to, int least) {
    const int64_t rows = (least + (from + 2 * to + 1) % 3) * share / 2;
    const int64_t pair = int64_t{members[from]} * job.size() + members[to];
    return at::arange(rows * kWidth, at::TensorOptions(at::kLong).device(device))
        .add_(pair << 32)
        .view({rows, kWidth});
  };
  for (const int least : {1, 0}) {
    std::vector<at::Tensor> sent;
    std::vector<at::Tensor> due;
    std::vector<int64_t> sent_rows;
    std::vector<int64_t> due_rows;
    for (int member = 0; member < group.size(); ++member) {
      sent_rows.push_back(sent.emplace_back(part(group.rank(), member, least)).size(0));
      due_rows.push_back(due.emplace_back(part(member, group.rank(), least)).size(0));
    }
    const at::Tensor expected = at::cat(due);
    const at::Tensor received = at::zeros_like(expected);
    group.all_to_all(received, due_rows, at::cat(sent), sent_rows)->wait();
    group.synchronize();
    require_correct(received.equal(expected), title);
  }
  job.barrier();  // no rank has found a wrong value
  if (job.rank() == 0) fmt::print("{}: correct\n", title);
}

int smallest_factor(int ranks) {
  for (int factor = 2; factor < ranks; ++factor) {
    if (ranks % factor == 0) return factor;
  }
  return ranks;
}

}  // namespace

int doctor_command(dist::Job& job, const Arguments& arguments) {
  const Config config = load_config(arguments.target, arguments.overrides);
  job.set_timeout(config.parallel.timeout);
  job.set_lockstep(true);
  job.set_activity("opening the device");
  const Platform platform(job, config);
  report_ranks(job, platform.info);
  std::fflush(stdout);

  const int per_host = ranks_per_host(job);
  const auto mesh_of = [&](int shard_size) {
    return dist::Mesh(job, platform.device(), *platform.world, {job.size(), shard_size});
  };
  std::set<int> shard_sizes{job.size()};
  if (per_host > 1) shard_sizes.insert(per_host);
  for (const int size : shard_sizes) {
    dist::Mesh mesh = mesh_of(size);
    Trial trial(job, platform.device(), mesh.group(dist::Axis::shard));
    trial.all_gather();
    trial.all_reduce();
    try_all_to_all(job, platform.device(), mesh, dist::Axis::shard);
  }
  // Also try a group of non-adjacent ranks: one rank per host, or else the smallest stride
  // that divides the job.
  const int stride = shard_sizes.size() > 1 ? per_host : smallest_factor(job.size());
  if (stride < job.size()) {
    dist::Mesh mesh = mesh_of(stride);
    try_all_to_all(job, platform.device(), mesh, dist::Axis::replica);
  }
  return kExitFinished;
}

}  // namespace upcast
