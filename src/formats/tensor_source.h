// Named tensors on disk, read piece by piece. Nothing is mapped, so only what is asked for takes memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "src/support/json.h"

namespace upcast {

struct TensorInfo {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;

  int64_t elements() const;
  int64_t bytes() const;
};

// Checks and reads {"dtype": "F32", "shape": [2, 3]}. Errors start with `source`.
TensorInfo parse_tensor_info(const std::string& name, const Json& entry, std::string_view source);

using NamedTensors = std::map<std::string, at::Tensor>;

// Reads may run on several threads.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual std::string location() const = 0;                    // for messages
  virtual const std::vector<TensorInfo>& tensors() const = 0;  // sorted by name

  const TensorInfo* find(std::string_view name) const;  // null if absent
  const TensorInfo& info(std::string_view name) const;  // InputError if absent

  // Fills `out` with the tensor's row-major bytes from byte `offset` on.
  void read(std::string_view name, int64_t offset, std::span<std::byte> out) const;
  at::Tensor read(std::string_view name) const;  // whole, on the host
  // The tensors whose names start with `prefix`, such as "adapter/", without it.
  NamedTensors read_group(std::string_view prefix) const;

 private:
  // `index` is into tensors(), and the range has been checked.
  virtual void read_range(size_t index, int64_t offset, std::span<std::byte> out) const = 0;
};

// safetensors' spelling, such as "BF16", which checkpoints use too. Parsing gives nothing for an unknown one.
std::string_view dtype_name(at::ScalarType dtype);
std::optional<at::ScalarType> parse_dtype(std::string_view name);

// The bytes of a contiguous tensor on the host.
std::span<std::byte> tensor_bytes(const at::Tensor& tensor);

}  // namespace upcast
