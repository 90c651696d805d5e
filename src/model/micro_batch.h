// Examples packed end to end, without padding, and copied to the device.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/rope.h"
#include "src/model/spec.h"
#include "src/pass/pass.h"

namespace upcast {

// The input of one stack.
struct Tokens {
  at::Tensor ids;        // int64
  at::Tensor positions;  // int64, from 0 in each example
  kernels::Segments segments;
  Rows rows;
  std::vector<kernels::Rotation> rotations;  // one for each of ModelSpec::ropes, without a gain
};

struct MicroBatch {
  Tokens encoder;  // only for an encoder-decoder
  Tokens decoder;
  // The decoder's tokens that predict a label, and those labels. Both are int64.
  at::Tensor supervised;
  at::Tensor targets;
  Rows supervised_rows;
};

// In transformers' convention: labels are unshifted, and negative ones are ignored.
struct ExampleView {
  int64_t index = 0;  // in the token store
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
};

class Packer {
 public:
  Packer(const ModelSpec& spec, at::Device device);

  // Queues the copies to the device, and does not wait for them.
  MicroBatch pack(std::span<const ExampleView> examples) const;

 private:
  struct Columns;
  Tokens finish(const Columns& columns) const;
  kernels::Rotation rotation(size_t rope, const Columns& columns, const at::Tensor& positions) const;

  const ModelSpec* spec_;
  at::Device device_;
  std::vector<at::Tensor> frequencies_;  // for each RoPE: [1, pairs], or [2, pairs] with its long ones
};

}  // namespace upcast
