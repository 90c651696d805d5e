#include "kernels/cuda/attention_args.h"
#include "kernels/cuda/device.cuh"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) ragged_offsets(RaggedOffsetsArgs args) {
  const int64_t slot = global_thread();
  if (slot > args.slots) return;
  const bool used = slot < args.examples;
  const int32_t first = args.offsets[used ? slot : args.examples];
#pragma unroll
  for (int i = 0; i < RaggedOffsetsArgs::kStrides; ++i) {
    args.starts[i * args.starts_stride + slot] = first * args.strides[i];
  }
  if (slot < args.slots) args.lengths[slot] = used ? args.offsets[slot + 1] - first : 0;
}

}  // namespace

void launch(const RaggedOffsetsArgs& args) {
  enqueue("ragged_offsets", ragged_offsets, divide_up(args.slots + 1, kThreads), kThreads, args);
}

}  // namespace upcast::kernels::cuda
