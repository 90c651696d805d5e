// The kernels of kernels/dropout.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// Sets `copies`, [tokens, count * width], to `narrow` under each key's mask. With `adds_back`, adds each copy
// under its mask to `narrow`.
struct DropoutArgs {
  Rows narrow;
  Rows copies;
  const int64_t* token_keys;
  int64_t tokens;
  int64_t width;
  float probability;
  uint64_t keys[kMostParts];
  int count;
  bool adds_back;
};
void launch(const DropoutArgs& args);

}  // namespace upcast::kernels::cuda
