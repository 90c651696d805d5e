#include "dist/communicator.h"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "dist/backend.h"

namespace upcast::dist {
namespace {

// The one entrance to both backends: it checks the tensors, and records the calls when asked to.
class CheckedCommunicator final : public Communicator {
 public:
  CheckedCommunicator(std::unique_ptr<Communicator> backend, at::Device device, int job_rank)
      : backend_(std::move(backend)), device_(device) {
    const char* folder = std::getenv("UPCAST_RECORD_COLLECTIVES");
    if (folder == nullptr) return;
    const std::string path = fmt::format("{}/rank-{}.txt", folder, job_rank);
    record_.open(path, std::ios::app);
    if (!record_) throw std::runtime_error(fmt::format("UPCAST_RECORD_COLLECTIVES: cannot write {}", path));
  }

  int rank() const override { return backend_->rank(); }
  int size() const override { return backend_->size(); }

  std::unique_ptr<Pending> all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    check("all_gather", all);
    check("all_gather", mine);
    if (all.scalar_type() != mine.scalar_type() || all.numel() != mine.numel() * size()) {
      throw std::invalid_argument(fmt::format("all_gather: {} parts of {} {} values do not fill {} {} values",
                                              size(), mine.numel(), c10::toString(mine.scalar_type()),
                                              all.numel(), c10::toString(all.scalar_type())));
    }
    record("all_gather", all);
    return backend_->all_gather(all, mine);
  }

  std::unique_ptr<Pending> all_reduce(const at::Tensor& values) override {
    check("all_reduce", values);
    if (values.scalar_type() != at::kFloat) {
      throw std::invalid_argument(
          fmt::format("all_reduce: expected Float values, found {}", c10::toString(values.scalar_type())));
    }
    record("all_reduce", values);
    return backend_->all_reduce(values);
  }

  void synchronize() override { backend_->synchronize(); }

 private:
  void check(std::string_view operation, const at::Tensor& tensor) const {
    if (tensor.device().type() != device_.type() || !tensor.is_contiguous()) {
      throw std::invalid_argument(fmt::format(
          "{}: expected a contiguous tensor on {}, found a {} one on {}", operation, device_.str(),
          tensor.is_contiguous() ? "contiguous" : "strided", tensor.device().str()));
    }
  }

  void record(std::string_view operation, const at::Tensor& tensor) {
    if (!record_.is_open()) return;
    // Flushed line by line, because a rank's communicators append to one file.
    record_ << fmt::format("{} ranks={} bytes={}\n", operation, size(), tensor.nbytes()) << std::flush;
  }

  std::unique_ptr<Communicator> backend_;
  at::Device device_;
  std::ofstream record_;
};

std::unique_ptr<Communicator> make_backend(Job& job, at::Device device, int group_size) {
  if constexpr (UPCAST_HAS_CUDA) {
    if (device.is_cuda()) return make_nccl_communicator(job, device, group_size);
  }
  if (device.is_cuda()) throw std::invalid_argument("make_communicator: this build has no NCCL backend");
  return make_mpi_communicator(job, group_size);
}

}  // namespace

std::unique_ptr<Communicator> make_communicator(Job& job, at::Device device, int group_size) {
  if (group_size < 1 || job.size() % group_size != 0) {
    throw std::invalid_argument(
        fmt::format("make_communicator: {} ranks cannot form groups of {}", job.size(), group_size));
  }
  return std::make_unique<CheckedCommunicator>(make_backend(job, device, group_size), device, job.rank());
}

}  // namespace upcast::dist
