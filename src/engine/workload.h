// What the memory plan is made for: the hardware, and the batches that will run on it.
#pragma once

#include <optional>
#include <span>

#include "kernels/product.h"
#include "src/data/batch_plan.h"
#include "src/data/token_store.h"

namespace upcast {

// What one rank achieves in a second. Only estimates of time use it.
struct Speeds {
  double flops = 0;
  double link = 0;     // bytes, to the other ranks of its node
  double network = 0;  // bytes, to other nodes
};

// For a GPU, an H100 with NVLink and 400 Gb/s of InfiniBand.
constexpr Speeds usual_speeds(at::DeviceType device) {
  return device == at::kCPU ? Speeds{100e9, 5e9, 1e9} : Speeds{400e12, 350e9, 40e9};
}

struct Hardware {
  at::DeviceType device = at::kCPU;
  kernels::Compute compute = kernels::Compute::fp32;
  int ranks = 1;
  int node_size = 1;
  int64_t memory_bytes = 0;      // per rank
  std::optional<Speeds> speeds;  // unset: usual_speeds()

  // Less what the allocator, cuBLAS and NCCL keep beyond the bytes in use.
  int64_t usable_bytes() const {
    constexpr int64_t kGpuLibraries = int64_t{1} << 30;
    return memory_bytes - memory_bytes / 12 - (device != at::kCPU ? kGpuLibraries : 0);
  }
};

// The batches to plan for. Each adapter set of the model is assumed to run such a batch. Tokens are those
// that are computed.
struct Workload {
  int64_t longest_example = 0;
  int64_t rank_tokens = 0;  // the most that one rank gets in one batch
  bool training = true;
  bool has_pairs = false;
  bool is_sweep = false;

  // For a sweep of both.
  Workload with(const Workload& other) const;
};

// For batches of `batch_size` from any of the stores.
Workload workload_of(std::span<const TokenStore* const> stores, BatchSize batch_size, int ranks,
                     bool training, bool shares_prompts);

}  // namespace upcast
