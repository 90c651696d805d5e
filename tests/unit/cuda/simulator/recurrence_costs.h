// The costs of the recurrence's kernels, as in costs.h.
#pragma once

#include "kernels/cuda/recurrence_args.h"
#include "tests/unit/cuda/simulator/costs.h"

namespace upcast::kernels::cuda {

// The bytes of so many values for each token of each head, or of each key head.
inline double bytes_per_head(const Chunks& chunks, double values) {
  return bytes_of(chunks.qk) * values * chunks.heads * chunks.count * kChunk;
}

inline double bytes_of_keys(const Chunks& chunks) {
  return bytes_of(chunks.qk) * 2 * chunks.key_width * chunks.key_heads * chunks.count * kChunk;
}

inline double bytes_of_dots(const Chunks& chunks) {
  return 4.0 * chunks.readers * chunks.key_heads * chunks.count * kChunk;
}

inline Cost cost_of(const ChunkKeysArgs& args) {
  return {"recurrence", 2 * bytes_of_keys(args.chunks)};
}

inline Cost cost_of(const ChunkWeightsArgs& args) {
  return {"recurrence", bytes_of_dots(args.chunks) + bytes_per_head(args.chunks, args.chunks.readers)};
}

inline Cost cost_of(const ScanArgs& args) {
  const Chunks& chunks = args.chunks;
  const double values = chunks.value_width;
  const bool writes = args.out.values.data != nullptr;
  const double kept =
      args.states.data == nullptr ? 0 : chunks.key_width + (args.backward ? chunks.readers : kChunk);
  // Each read of the state is two products, and the write is one.
  const int reads = chunks.readers / kChunk - (writes ? 0 : 1);
  const double depth = reads * (chunks.key_width + kChunk) + chunks.key_width;
  return {args.tensor_cores ? "recurrence_scan" : "recurrence_scan on CUDA cores",
          bytes_of_keys(chunks) +
              bytes_per_head(chunks, chunks.readers + values * ((writes ? 2 : 1) + kept / kChunk)),
          2 * depth * values * chunks.heads * chunks.count * kChunk, args.tensor_cores ? "16-bit" : "fp32"};
}

inline Cost cost_of(const ChunkGradientArgs& args) {
  const Chunks& chunks = args.chunks;
  const double of_keys = chunks.key_width * (3 + (chunks.readers + 2.0 * chunks.value_width) / kChunk);
  const double of_mixers = chunks.readers * (1 + 4 / bytes_of(chunks.qk));
  return {"recurrence",
          bytes_of_keys(chunks) + bytes_of_dots(chunks) + bytes_per_head(chunks, of_keys + of_mixers)};
}

}  // namespace upcast::kernels::cuda
