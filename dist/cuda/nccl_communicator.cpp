// Collectives on GPUs. All communicators of a rank share one stream, which gives them the single order that
// NCCL needs between communicators on one device. They are nonblocking, so no thread is ever held inside NCCL
// when the job has to be aborted.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>
#include <nccl.h>

#include <deque>
#include <map>
#include <thread>

#include "dist/backend.h"
#include "dist/ending.h"
#include "dist/mpi_calls.h"

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;
using Event = std::shared_ptr<CUevent_st>;

bool has_failed(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

void check_nccl(ncclResult_t result, std::string_view operation) {
  if (!has_failed(result)) return;
  throw std::runtime_error(fmt::format("NCCL failed in {}: {}. {} (NCCL_DEBUG=INFO tells more.)", operation,
                                       ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

// The stream's device must be current. CUDA lets an event be destroyed while streams still wait for it.
Event record_event(cudaStream_t stream) {
  cudaEvent_t raw = nullptr;
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&raw, cudaEventDisableTiming));
  Event event(raw, cudaEventDestroy);
  C10_CUDA_CHECK(cudaEventRecord(raw, stream));
  return event;
}

bool has_happened(const Event& event) {
  const cudaError_t result = cudaEventQuery(event.get());
  if (result != cudaErrorNotReady) {
    C10_CUDA_CHECK(result);
    return true;
  }
  std::ignore = cudaGetLastError();
  return false;
}

// The caching allocator hands a freed block to the next work on the stream that allocated it. So the tensors
// are held until that stream has been ordered after the collective, even if nobody calls wait(). Unlike
// recordStream, this never delays the reuse of a block, and memory use does not depend on timing.
class NcclPending final : public Pending {
 public:
  NcclPending(Event done, c10::cuda::CUDAStream caller, std::vector<at::Tensor> tensors)
      : done_(std::move(done)), caller_(caller), tensors_(std::move(tensors)) {}

  ~NcclPending() override {
    if (!caller_waits_) std::ignore = cudaStreamWaitEvent(caller_.stream(), done_.get(), 0);
  }

  void wait() override {
    const c10::cuda::CUDAGuard guard(caller_.device());
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaStreamWaitEvent(current.stream(), done_.get(), 0));
    caller_waits_ |= current == caller_;
  }

 private:
  Event done_;
  c10::cuda::CUDAStream caller_;
  std::vector<at::Tensor> tensors_;
  bool caller_waits_ = false;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(Job& job, at::Device device)
      : job_(job),
        vitals_(job.state().vitals),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())),
        monitor_([this] { monitor(); }) {
    before_leaving([this] { abort(); });
  }

  // Collective over the job. A group that was joined before keeps its NCCL communicator.
  ncclComm_t join(const Group& group) {
    const c10::cuda::CUDAGuard guard(stream_.device());
    const auto known = comms_.find(group.members);
    const bool makes_id = known == comms_.end() && group.rank == 0;
    ncclUniqueId id{};
    if (makes_id) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    // A rank whose group is known takes part too, because the other ranks' groups may be new.
    const std::vector<std::string> ids = job_.all_gather({id.internal, makes_id ? sizeof id.internal : 0});
    // The watchdog compares the ranks' counts of collectives, so every rank counts this one.
    vitals_.start_tensor_collective();
    if (known != comms_.end()) {
      vitals_.finish_tensor_collective();
      return known->second;
    }
    ids[group.members.front()].copy(id.internal, sizeof id.internal);

    ncclComm_t comm = nullptr;
    {
      const std::lock_guard lock(mutex_);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      check_nccl(ncclCommInitRankConfig(&comm, group.size(), id, group.rank, &config),
                 "ncclCommInitRankConfig");
      comms_[group.members] = comm;
    }
    await_call(comm, "ncclCommInitRankConfig");
    vitals_.finish_tensor_collective();
    return comm;
  }

  // Runs call(stream) after the work queued on the current stream.
  template <class Call>
  std::unique_ptr<Pending> launch(ncclComm_t comm, std::string_view operation,
                                  std::vector<at::Tensor> tensors, Call call) {
    const c10::cuda::CUDAGuard guard(stream_.device());
    const c10::cuda::CUDAStream caller = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaStreamWaitEvent(stream_.stream(), record_event(caller.stream()).get(), 0));
    vitals_.start_tensor_collective();
    {
      const std::lock_guard lock(mutex_);
      check_nccl(call(stream_.stream()), operation);
    }
    // A thread of NCCL's launches the kernel. An event recorded before that would not cover it.
    await_call(comm, operation);
    Event done = record_event(stream_.stream());
    const std::lock_guard lock(mutex_);
    in_flight_.push_back(done);
    return std::make_unique<NcclPending>(std::move(done), caller, std::move(tensors));
  }

  // Polls, because a host thread blocked inside CUDA can hold locks that an abort needs.
  void synchronize() {
    const c10::cuda::CUDAGuard guard(stream_.device());
    for (cudaStream_t stream : {c10::cuda::getCurrentCUDAStream().stream(), stream_.stream()}) {
      const Event event = record_event(stream);
      for (const Backoff backoff; !has_happened(event);) backoff.pause();
    }
  }

  void close() override {
    synchronize();
    closing_ = true;
    monitor_.join();
    const c10::cuda::CUDAGuard guard(stream_.device());
    vitals_.tensor_finished = vitals_.tensor_started.load();
    vitals_.start_tensor_collective();
    while (!comms_.empty()) {
      ncclComm_t comm = comms_.begin()->second;
      std::unique_lock lock(mutex_);
      check_nccl(ncclCommFinalize(comm), "ncclCommFinalize");
      lock.unlock();
      await_call(comm, "ncclCommFinalize");
      lock.lock();
      comms_.erase(comms_.begin());
      check_nccl(ncclCommDestroy(comm), "ncclCommDestroy");
    }
    vitals_.finish_tensor_collective();
    before_leaving({});
  }

 private:
  // Needs `mutex_`. Throws once the communicator has failed.
  static bool is_busy(ncclComm_t comm, std::string_view operation) {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm, &state), operation);
    check_nccl(state, operation);
    return state == ncclInProgress;
  }

  void await_call(ncclComm_t comm, std::string_view operation) {
    for (const Backoff backoff;; backoff.pause()) {
      const std::lock_guard lock(mutex_);
      if (!is_busy(comm, operation)) return;
    }
  }

  // The host runs ahead of the GPU, and then blocks wherever it reads a result. This thread is the one that
  // sees collectives finish or fail. It is not the watchdog, which a stuck driver must not be able to stop.
  void monitor() {
    try {
      C10_CUDA_CHECK(cudaSetDevice(stream_.device_index()));
      for (; !closing_; std::this_thread::sleep_for(20ms)) {
        const std::lock_guard lock(mutex_);
        for (const auto& [members, comm] : comms_) is_busy(comm, "a collective");
        for (; !in_flight_.empty() && has_happened(in_flight_.front()); in_flight_.pop_front()) {
          vitals_.finish_tensor_collective();
        }
      }
    } catch (const c10::Error& error) {
      job_.fail(1, error.what_without_backtrace());
    } catch (const std::exception& error) {
      job_.fail(1, error.what());
    }
  }

  // The process is about to exit. The lock is kept, so that no thread touches a freed communicator.
  void abort() {
    mutex_.lock();
    std::ignore = cudaSetDevice(stream_.device_index());
    // As a group, all kernels are told to stop before NCCL waits for any of them.
    ncclGroupStart();
    for (const auto& [members, comm] : comms_) ncclCommAbort(comm);
    ncclGroupEnd();
  }

  Job& job_;
  Vitals& vitals_;
  const c10::cuda::CUDAStream stream_;

  // Held around every call on a communicator: even ncclCommGetAsyncError changes it.
  std::mutex mutex_;
  // Only the caller's thread changes it. Being sorted, it gives all ranks one order to finalise in.
  std::map<RankList, ncclComm_t> comms_;
  std::deque<Event> in_flight_;
  std::atomic<bool> closing_ = false;
  std::thread monitor_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(NcclTransport& transport, const Group& group)
      : transport_(transport), comm_(transport.join(group)), rank_(group.rank), size_(group.size()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Pending> all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    return transport_.launch(comm_, "ncclAllGather", {all, mine}, [&](cudaStream_t stream) {
      return ncclAllGather(mine.data_ptr(), all.data_ptr(), mine.nbytes(), ncclUint8, comm_, stream);
    });
  }

  std::unique_ptr<Pending> all_reduce(const at::Tensor& values) override {
    return transport_.launch(comm_, "ncclAllReduce", {values}, [&](cudaStream_t stream) {
      return ncclAllReduce(values.data_ptr(), values.data_ptr(), values.numel(), ncclFloat32, ncclSum, comm_,
                           stream);
    });
  }

  // Sends and receives in one NCCL group progress concurrently, so their order cannot deadlock. Both ends
  // skip an empty transfer.
  std::unique_ptr<Pending> all_to_all(const at::Tensor& incoming, RowCounts incoming_rows,
                                      const at::Tensor& outgoing, RowCounts outgoing_rows) override {
    const std::vector<std::span<std::byte>> targets = split_rows(incoming, incoming_rows);
    const std::vector<std::span<std::byte>> sources = split_rows(outgoing, outgoing_rows);
    return transport_.launch(comm_, "ncclSend and ncclRecv", {incoming, outgoing}, [&](cudaStream_t stream) {
      ncclResult_t result = ncclGroupStart();
      if (has_failed(result)) return result;
      const auto post = [&](auto function, std::span<std::byte> bytes, int member) {
        if (has_failed(result) || bytes.empty()) return;
        result = function(bytes.data(), bytes.size(), ncclUint8, member, comm_, stream);
      };
      for (int member = 0; member < size_; ++member) {
        post(ncclSend, sources[member], member);
        post(ncclRecv, targets[member], member);
      }
      // Also after a failure: a group left open would hold back this thread's ncclCommAbort.
      const ncclResult_t ended = ncclGroupEnd();
      return has_failed(result) ? result : ended;
    });
  }

  void synchronize() override { transport_.synchronize(); }

 private:
  NcclTransport& transport_;
  ncclComm_t comm_;
  int rank_;
  int size_;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Job& job, at::Device device, const Group& group) {
  std::unique_ptr<Transport>& transport = job.state().nccl_transport;
  if (!transport) transport = std::make_unique<NcclTransport>(job, device);
  return std::make_unique<NcclCommunicator>(static_cast<NcclTransport&>(*transport), group);
}

}  // namespace upcast::dist
