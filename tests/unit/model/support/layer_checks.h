// Checks of one layer by itself, with random weights and no files. To check a new layer, or a new type of
// adapter, add it to cases.cpp.
#pragma once

#include "src/model/builder.h"

namespace upcast::testing {

// The model around a layer under test has this hidden size, and one RoPE, for heads of this size. It offers
// an encoder's output, and a position bias for this many heads.
inline constexpr int64_t kHidden = 32;
inline constexpr int64_t kHeadDim = 16;
inline constexpr int64_t kHeads = 4;

struct LayerCase {
  std::string name;
  std::vector<SublayerSpec> sublayers;  // its modules' names start with "block."
  bool transposed_projections = false;
  std::string output_scale;
};

struct AdapterCase {
  std::string name;
  AdapterConfig config;
};

std::vector<LayerCase> layer_cases();
// Those that the layer can take.
std::vector<AdapterCase> adapter_cases(const LayerCase& layer);

// Runs the layer's backward, and LibTorch's autograd through the layer's own forward, both in fp32. Returns a
// line for each input or parameter whose two gradients differ. The forward itself is for the parity tests to
// check.
std::vector<std::string> wrong_gradients(const LayerCase& layer, const AdapterConfig& adapter);

// Bytes per token.
struct KeptBytes {
  int64_t stated = 0;    // by footprint()
  int64_t measured = 0;  // the memory that LibTorch's allocator gets back when the tape is dropped
};
// `settings` gives the kernels, the compute type, the kind of device and the spare columns. Tensors are on
// the CPU.
KeptBytes kept_bytes(const LayerCase& layer, const AdapterConfig& adapter, const Pass& settings);

}  // namespace upcast::testing
