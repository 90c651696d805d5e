#include "dist/communicator.h"

#include <ATen/MemoryOverlap.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <set>
#include <stdexcept>

#include "dist/backend.h"

namespace upcast::dist {
namespace {

int64_t row_bytes(const at::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(1)) * tensor.element_size();
}

// Wraps either backend: it checks the tensors, and records the calls when asked to.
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
    record("all_gather", "bytes", all.nbytes());
    return backend_->all_gather(all, mine);
  }

  std::unique_ptr<Pending> all_reduce(const at::Tensor& values) override {
    check("all_reduce", values);
    if (values.scalar_type() != at::kFloat) {
      throw std::invalid_argument(
          fmt::format("all_reduce: expected Float values, found {}", c10::toString(values.scalar_type())));
    }
    record("all_reduce", "bytes", values.nbytes());
    return backend_->all_reduce(values);
  }

  std::unique_ptr<Pending> all_to_all(const at::Tensor& incoming, RowCounts incoming_rows,
                                      const at::Tensor& outgoing, RowCounts outgoing_rows) override {
    check_rows(incoming, incoming_rows);
    check_rows(outgoing, outgoing_rows);
    if (incoming.scalar_type() != outgoing.scalar_type() ||
        incoming.sizes().slice(1) != outgoing.sizes().slice(1)) {
      throw std::invalid_argument(
          fmt::format("all_to_all: {} [{}] and {} [{}] have different rows",
                      c10::toString(incoming.scalar_type()), fmt::join(incoming.sizes(), ", "),
                      c10::toString(outgoing.scalar_type()), fmt::join(outgoing.sizes(), ", ")));
    }
    if (incoming_rows[rank()] != outgoing_rows[rank()]) {
      throw std::invalid_argument(fmt::format("all_to_all: this rank sends itself {} rows, and expects {}",
                                              outgoing_rows[rank()], incoming_rows[rank()]));
    }
    if (incoming.numel() > 0 && at::get_overlap_status(incoming, outgoing) != at::MemOverlapStatus::No)
      throw std::invalid_argument("all_to_all: the tensors overlap");
    // The counts differ between ranks, and are left out so that all ranks' records are equal.
    record("all_to_all", "row_bytes", row_bytes(outgoing));
    return backend_->all_to_all(incoming, incoming_rows, outgoing, outgoing_rows);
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

  void check_rows(const at::Tensor& tensor, RowCounts rows) const {
    check("all_to_all", tensor);
    if (tensor.dim() > 0 && std::ssize(rows) == size() && std::ranges::min(rows) >= 0 &&
        std::accumulate(rows.begin(), rows.end(), int64_t{0}) == tensor.size(0)) {
      return;
    }
    throw std::invalid_argument(
        fmt::format("all_to_all: the counts [{}] do not divide the rows of [{}] among {} ranks",
                    fmt::join(rows, ", "), fmt::join(tensor.sizes(), ", "), size()));
  }

  void record(std::string_view operation, std::string_view measure, size_t bytes) {
    if (!record_.is_open()) return;
    // Flushed line by line, because a rank's communicators append to one file.
    record_ << fmt::format("{} ranks={} {}={}\n", operation, size(), measure, bytes) << std::flush;
  }

  std::unique_ptr<Communicator> backend_;
  at::Device device_;
  std::ofstream record_;
};

std::unique_ptr<Communicator> make_backend(Job& job, at::Device device, const Group& group) {
  if constexpr (UPCAST_HAS_CUDA) {
    if (device.is_cuda()) return make_nccl_communicator(job, device, group);
  }
  if (device.is_cuda()) throw std::invalid_argument("make_communicator: this build has no NCCL backend");
  return make_mpi_communicator(job, group);
}

}  // namespace

std::vector<std::span<std::byte>> split_rows(const at::Tensor& tensor, RowCounts rows) {
  std::vector<std::span<std::byte>> parts;
  parts.reserve(rows.size());
  auto* next = static_cast<std::byte*>(tensor.data_ptr());
  const int64_t bytes = row_bytes(tensor);
  for (const int64_t count : rows) next += parts.emplace_back(next, count * bytes).size();
  return parts;
}

std::unique_ptr<Communicator> make_communicator(Job& job, at::Device device, const RankList& members) {
  const std::set<int> distinct(members.begin(), members.end());
  if (!distinct.contains(job.rank()) || distinct.size() != members.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= job.size()) {
    throw std::invalid_argument(
        fmt::format("make_communicator: expected distinct ranks below {} that include {}, found [{}]",
                    job.size(), job.rank(), fmt::join(members, ", ")));
  }
  const auto rank = static_cast<int>(std::ranges::find(members, job.rank()) - members.begin());
  return std::make_unique<CheckedCommunicator>(make_backend(job, device, {members, rank}), device,
                                               job.rank());
}

std::unique_ptr<Communicator> make_world(Job& job, at::Device device) {
  RankList all(job.size());
  std::iota(all.begin(), all.end(), 0);
  return make_communicator(job, device, all);
}

}  // namespace upcast::dist
