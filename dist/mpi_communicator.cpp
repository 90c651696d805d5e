// Collectives on host memory. MPI moves data only while someone calls it, so a thread of ours does, and the
// caller computes meanwhile. They are built from sends and receives, because MPI's collectives take their
// counts as int, and its all-reduce promises neither an order of summation nor equal bits on all ranks.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <stdexcept>
#include <thread>
#include <utility>

#include "dist/backend.h"
#include "dist/mpi_calls.h"
#include "dist/placement.h"
#include "dist/routes.h"

namespace upcast::dist {
namespace {

// Bounds the all-reduce's scratch memory.
constexpr size_t kReduceBlockBytes = size_t{16} << 20;

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(Job& job) : job_(job), vitals_(job.state().vitals), thread_([this] { run(); }) {}

  // The tasks own their tensors, so these outlive a caller that unwinds.
  std::shared_future<void> all_gather(const Group& group, const at::Tensor& all, const at::Tensor& mine) {
    return submit([this, group, all, mine] { gather(group, bytes_of(all), bytes_of(mine)); });
  }

  std::shared_future<void> all_reduce(const Group& group, const at::Tensor& values) {
    return submit([this, group, values] {
      const std::span<std::byte> all = bytes_of(values);
      for (size_t at = 0; at < all.size(); at += kReduceBlockBytes) {
        reduce(group, all.subspan(at, std::min(kReduceBlockBytes, all.size() - at)));
      }
    });
  }

  std::shared_future<void> all_to_all(const Group& group, const at::Tensor& incoming, RowCounts incoming_rows,
                                      const at::Tensor& outgoing, RowCounts outgoing_rows) {
    return submit([this, group, incoming, outgoing, targets = split_rows(incoming, incoming_rows),
                   sources = split_rows(outgoing, outgoing_rows)] { trade(group, targets, sources); });
  }

  void drain() const {
    if (last_.valid()) last_.wait();
  }

  void close() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

 private:
  struct Task {
    std::function<void()> work;
    std::promise<void> done;
  };

  std::shared_future<void> submit(std::function<void()> work) {
    vitals_.start_tensor_collective();
    {
      const std::lock_guard lock(mutex_);
      last_ = tasks_.emplace_back(Task{std::move(work)}).done.get_future();
    }
    wake_.notify_one();
    return last_;
  }

  void run() {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      try {
        task.work();
      } catch (const std::exception& error) {
        job_.fail(1, error.what());
      }
      task.work = nullptr;
      vitals_.finish_tensor_collective();
      task.done.set_value();
    }
  }

  // Sends outgoing(m) to each other member m, and fills incoming(m) from it. Each starts at its next
  // neighbour, so that not all turn to member 0 first.
  template <class Outgoing, class Incoming>
  void exchange_with_all(const Group& group, Outgoing outgoing, Incoming incoming) {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (int distance = 1; distance < group.size(); ++distance) {
      const int member = (group.rank + distance) % group.size();
      sends.push_back({group.members[member], outgoing(member)});
      receives.push_back({group.members[member], incoming(member)});
    }
    exchange(sends, receives, kTensorTag, vitals_.progress);
  }

  // Member m has its part of `all`, the m-th of `stride` bytes, and gets the others. The last parts may be
  // short or empty.
  void spread(const Group& group, std::span<std::byte> all, size_t stride) {
    const auto range = [&](int first, int end) {
      const size_t begin = std::min(first * stride, all.size());
      return all.subspan(begin, std::min(end * stride, all.size()) - begin);
    };
    // A run of parts that passes the group's end goes on at its start.
    const auto pieces = [&](int first, int count) {
      return std::array{range(first, first + count), range(0, std::max(0, first + count - group.size()))};
    };
    for (const std::vector<Hop>& round : all_gather_rounds(group.rank, group.size())) {
      std::vector<Send> sends;
      std::vector<Receive> receives;
      for (const auto& [to, from, parts] : round) {
        for (const auto piece : pieces(group.rank, parts)) sends.push_back({group.members[to], piece});
        for (const auto piece : pieces(from, parts)) receives.push_back({group.members[from], piece});
      }
      exchange(sends, receives, kTensorTag, vitals_.progress);
    }
  }

  void gather(const Group& group, std::span<std::byte> all, std::span<const std::byte> mine) {
    std::byte* place = all.data() + group.rank * mine.size();
    if (place != mine.data()) std::ranges::copy(mine, place);
    spread(group, all, mine.size());
  }

  // The sizes are exchanged first. MPI takes a message that is too short without complaint, and would match
  // one that nobody expects with a receive of the next collective.
  void trade(const Group& group, const std::vector<std::span<std::byte>>& targets,
             const std::vector<std::span<std::byte>>& sources) {
    std::vector<size_t> sent(group.size());
    std::vector<size_t> coming(group.size());
    std::ranges::transform(sources, sent.begin(), std::ranges::size);
    coming[group.rank] = sent[group.rank];
    exchange_with_all(
        group, [&](int member) { return std::as_bytes(std::span(&sent[member], 1)); },
        [&](int member) { return std::as_writable_bytes(std::span(&coming[member], 1)); });
    for (int member = 0; member < group.size(); ++member) {
      if (coming[member] == targets[member].size()) continue;
      throw std::invalid_argument(fmt::format("all_to_all: rank {} sends {} bytes, and this rank expects {}",
                                              group.members[member], coming[member], targets[member].size()));
    }
    exchange_with_all(
        group, [&](int member) { return sources[member]; }, [&](int member) { return targets[member]; });
    std::ranges::copy(sources[group.rank], targets[group.rank].begin());
  }

  // Each member sums one slice, in rank order, and hands it to the others. So a sum does not depend on where
  // in a tensor its value lies, nor on how a buffer was cut into tensors.
  void reduce(const Group& group, std::span<std::byte> block) {
    const auto slice = [&](int member) {
      const Shard shard = shard_of(std::ssize(block), member, group.size());
      return block.subspan(shard.offset, shard.bytes);
    };
    const std::span<std::byte> own = slice(group.rank);
    const size_t count = own.size() / sizeof(float);
    scratch_.resize(std::max(scratch_.size(), count * group.size()));
    const auto term = [&](int member) { return std::span(scratch_).subspan(member * count, count); };
    exchange_with_all(group, slice, [&](int member) { return std::as_writable_bytes(term(member)); });

    auto* sum = reinterpret_cast<float*>(own.data());
    if (group.rank != 0) {
      std::copy_n(sum, count, term(group.rank).data());
      std::copy_n(term(0).data(), count, sum);
    }
    for (int member = 1; member < group.size(); ++member) {
      const float* addend = term(member).data();
#pragma omp simd
      for (size_t i = 0; i < count; ++i) sum[i] += addend[i];
    }
    spread(group, block, shard_of(std::ssize(block), 0, group.size()).stride);
  }

  Job& job_;
  Vitals& vitals_;
  std::shared_future<void> last_;  // used by the caller's thread only
  std::vector<float> scratch_;     // used by `thread_` only

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Task> tasks_;
  bool closing_ = false;
  std::thread thread_;
};

class MpiPending final : public Pending {
 public:
  MpiPending() = default;
  MpiPending(std::shared_future<void> done, at::Tensor on_host, at::Tensor result)
      : done_(std::move(done)), on_host_(std::move(on_host)), result_(std::move(result)) {}

  void wait() override {
    if (!done_.valid()) return;
    std::exchange(done_, {}).wait();
    if (!result_.is_cpu()) result_.copy_(on_host_);
  }

 private:
  std::shared_future<void> done_;
  at::Tensor on_host_;
  at::Tensor result_;
};

// Tensors of a device other than the CPU pass through a copy in host memory.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MpiTransport& transport, Group group) : transport_(transport), group_(std::move(group)) {}

  int rank() const override { return group_.rank; }
  int size() const override { return group_.size(); }

  std::unique_ptr<Pending> all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    const at::Tensor source = mine.cpu();
    const at::Tensor target = all.is_cpu() ? all : source.new_empty(all.sizes());
    return std::make_unique<MpiPending>(transport_.all_gather(group_, target, source), target, all);
  }

  std::unique_ptr<Pending> all_reduce(const at::Tensor& values) override {
    const at::Tensor target = values.cpu();
    return std::make_unique<MpiPending>(transport_.all_reduce(group_, target), target, values);
  }

  std::unique_ptr<Pending> all_to_all(const at::Tensor& incoming, RowCounts incoming_rows,
                                      const at::Tensor& outgoing, RowCounts outgoing_rows) override {
    const at::Tensor source = outgoing.cpu();
    const at::Tensor target = incoming.is_cpu() ? incoming : source.new_empty(incoming.sizes());
    return std::make_unique<MpiPending>(
        transport_.all_to_all(group_, target, incoming_rows, source, outgoing_rows), target, incoming);
  }

  void synchronize() override { transport_.drain(); }

 private:
  MpiTransport& transport_;
  Group group_;
};

// A group of one needs neither MPI nor host memory.
class LoneCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }

  std::unique_ptr<Pending> all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    if (all.data_ptr() != mine.data_ptr()) all.copy_(mine.view(all.sizes()));
    return std::make_unique<MpiPending>();
  }
  std::unique_ptr<Pending> all_reduce(const at::Tensor&) override { return std::make_unique<MpiPending>(); }
  std::unique_ptr<Pending> all_to_all(const at::Tensor& incoming, RowCounts, const at::Tensor& outgoing,
                                      RowCounts) override {
    incoming.copy_(outgoing);
    return std::make_unique<MpiPending>();
  }
  void synchronize() override {}
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(Job& job, const Group& group) {
  if (group.size() == 1) return std::make_unique<LoneCommunicator>();
  std::unique_ptr<Transport>& transport = job.state().mpi_transport;
  if (!transport) transport = std::make_unique<MpiTransport>(job);
  return std::make_unique<MpiCommunicator>(static_cast<MpiTransport&>(*transport), group);
}

}  // namespace upcast::dist
