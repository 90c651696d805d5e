// train.offload_activations: the inputs of recomputed blocks wait in pinned host memory between
// forward and backward. The copies run on a separate CUDA stream, overlap with a block's compute, and
// never block the host.
#pragma once

#include <map>
#include <optional>

#include "dist/copy_stream.h"

namespace upcast {

// The offloaded inputs of one round. At most two are on the device, besides that of the block being computed.
// If the copies fall behind, the compute stream waits for them.
class OffloadedInputs {
 public:
  explicit OffloadedInputs(const dist::CopyStream& stream) : stream_(stream) {}
  ~OffloadedInputs();
  OffloadedInputs(const OffloadedInputs&) = delete;
  OffloadedInputs& operator=(const OffloadedInputs&) = delete;

  // Before the block's forward, which must leave `input` as it is. `lane` numbers the round's micro-batches.
  void put(size_t stage, size_t lane, const at::Tensor& input);
  // Before the block's backward. Starts to fetch the input that is needed next.
  at::Tensor take(size_t stage, size_t lane);

 private:
  using Key = std::pair<size_t, size_t>;
  // The order of backward: the stages downwards, and within each the lanes upwards.
  struct NeededSooner {
    bool operator()(const Key& a, const Key& b) const {
      return a.first != b.first ? a.first > b.first : a.second < b.second;
    }
  };
  struct Input {
    at::Tensor on_host;
    at::Tensor on_device;  // defined during the copy to the host, and again once it is fetched
    c10::Event copied;     // marks the end of its latest copy, in either direction
  };

  void fetch(Input& input) const;

  const dist::CopyStream& stream_;
  std::map<Key, Input, NeededSooner> inputs_;
  std::optional<Key> leaving_;
};

}  // namespace upcast
