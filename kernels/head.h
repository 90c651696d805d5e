// The embedding lookup and the LM head's cross-entropy, on a frozen token table that is gathered one slice of
// the vocabulary at a time.
#pragma once

#include "kernels/matrix.h"

namespace upcast::kernels {

// Embedding lookup in the slice that starts at `first_row`, for int64 `ids`. Returns fp32 [ids, width]. An id
// inside the slice gets its row. Any other keeps its row of `partial`, the result of the earlier slices,
// which may be overwritten. If `partial` is undefined, those rows are unspecified.
using LookUp = at::Tensor(const Matrix& slice, int64_t first_row, const at::Tensor& ids,
                          const at::Tensor& partial);

// The state of an online softmax over the slices so far: fp32, a row per token. A logit z has the weight
// exp(z - m), where m is the running maximum. The loss's gradient with respect to the head's input is the
// softmax-weighted mean of the table's rows less the target's row, so it is accumulated here too, and a
// frozen head needs no backward pass.
struct HeadSums {
  at::Tensor stats;       // [tokens, 3], as SoftmaxChunk returns them
  at::Tensor other_rows;  // [tokens, width]: the weighted sum of the non-target rows; only for a gradient
  at::Tensor target_row;  // [tokens, width]: the target's row, once its slice has passed; likewise
};

// What one slice of the vocabulary contributes.
struct HeadSlice {
  Matrix table;           // the slice's rows
  at::Tensor targets;     // as SoftmaxChunk took them
  at::Tensor stats;       // what it returned
  at::Tensor other_rows;  // its exp(z - m) times `table`, in the activation dtype; only for a gradient
  float softcap = 0;
  bool first = false;  // the first slice, which initialises the sums

  // Outputs, defined only for the last slice. It writes these and need not update the sums.
  at::Tensor losses;    // fp32 [tokens, 1]
  at::Tensor gradient;  // of `scale` times the losses, with respect to the head's input; like `other_rows`
  float scale = 1;
};

// One step of the online softmax: rescales the sums to the new maximum and adds the slice. The last slice
// finishes the log-sum-exp, and gives the losses. A table of one slice needs no sums.
using FoldHeadSlice = void(const HeadSums& sums, const HeadSlice& slice);

}  // namespace upcast::kernels
