// Examples packed end to end, without padding, and staged on the device.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/rope.h"
#include "src/adapter/pass.h"
#include "src/model/spec.h"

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
  struct Builder;
  Tokens finish(const Builder& builder) const;

  const ModelSpec* spec_;
  at::Device device_;
  std::vector<at::Tensor> frequencies_;
};

// On a GPU through pinned memory, so that the host does not wait for the work queued before it.
at::Tensor stage_on(at::Device device, const at::Tensor& host);
at::Tensor stage_on(at::Device device, std::span<const int64_t> values);

}  // namespace upcast
