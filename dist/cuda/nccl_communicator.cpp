// Collectives on GPUs. All communicators of a rank share one stream, which gives them the single order that
// NCCL needs between communicators on one device. They are nonblocking, so no thread is ever held inside NCCL
// when the job has to be aborted.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>
#include <nccl.h>

#include <cstring>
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

void check_nccl(ncclResult_t result, std::string_view operation) {
  if (result == ncclSuccess || result == ncclInProgress) return;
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

  // Collective over the job. Groups of one size share a communicator.
  ncclComm_t join(int group_size) {
    if (const auto known = comms_.find(group_size); known != comms_.end()) return known->second;
    const c10::cuda::CUDAGuard guard(stream_.device());
    const int rank = job_.rank() % group_size;
    ncclUniqueId id{};
    if (rank == 0) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    const std::vector<std::string> ids = job_.all_gather({id.internal, rank == 0 ? sizeof id.internal : 0});
    std::memcpy(id.internal, ids[job_.rank() - rank].data(), sizeof id.internal);

    vitals_.start_tensor_collective();
    ncclComm_t comm = nullptr;
    {
      const std::lock_guard lock(mutex_);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      check_nccl(ncclCommInitRankConfig(&comm, group_size, id, rank, &config), "ncclCommInitRankConfig");
      comms_[group_size] = comm;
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
        for (const auto& [size, comm] : comms_) is_busy(comm, "a collective");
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
    for (const auto& [size, comm] : comms_) ncclCommAbort(comm);
    ncclGroupEnd();
  }

  Job& job_;
  Vitals& vitals_;
  const c10::cuda::CUDAStream stream_;

  // Held around every call on a communicator: even ncclCommGetAsyncError changes it.
  std::mutex mutex_;
  std::map<int, ncclComm_t> comms_;  // by group size; only the caller's thread changes it
  std::deque<Event> in_flight_;
  std::atomic<bool> closing_ = false;
  std::thread monitor_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(NcclTransport& transport, int rank, int size)
      : transport_(transport), comm_(transport.join(size)), rank_(rank), size_(size) {}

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

  void synchronize() override { transport_.synchronize(); }

 private:
  NcclTransport& transport_;
  ncclComm_t comm_;
  int rank_;
  int size_;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Job& job, at::Device device, int group_size) {
  std::unique_ptr<Transport>& transport = job.state().nccl_transport;
  if (!transport) transport = std::make_unique<NcclTransport>(job, device);
  return std::make_unique<NcclCommunicator>(static_cast<NcclTransport&>(*transport), job.rank() % group_size,
                                            group_size);
}

}  // namespace upcast::dist
