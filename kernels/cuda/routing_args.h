// The kernels of kernels/routing.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// A Routing and its spec.
struct Slots {
  float* scores;
  int32_t* choices;
  float* weights;
  int32_t* places;
  int64_t tokens;
  int experts;
  int chosen;
  bool sigmoid;
  bool renormalise;
  float scale;
  Array scales;
};

// Writes the scores, choices and weights.
struct ChooseArgs {
  Slots slots;
  const float* logits;
  Array bias;
  int groups;  // at most a warp of them
  int kept_groups;
};
void launch(const ChooseArgs& args);

// Writes the places and `ends`.
struct SortSlotsArgs {
  Slots slots;
  int32_t* ends;
  float* load;
};
void launch(const SortSlotsArgs& args);

struct DispatchArgs {
  Slots slots;
  Rows x;
  Rows out;
  int64_t width;
};
void launch(const DispatchArgs& args);

struct CombineArgs {
  Slots slots;
  Rows rows;
  Rows addend;
  Rows out;
  int64_t width;
  bool weighted;
};
void launch(const CombineArgs& args);

struct CombineBackwardArgs {
  Slots slots;
  Rows d_out;
  Rows rows;
  Rows d_rows;
  float* d_weights;  // [tokens, chosen]
  float* d_logits;
  int64_t width;
};
void launch(const CombineBackwardArgs& args);

}  // namespace upcast::kernels::cuda
