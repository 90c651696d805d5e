// An adapter that trained on a shifted base, as an ordinary one for the original base. Since
// W - B0 A0 + B A = W + [B, -B0] [A; A0], that is a LoRA of twice the rank.
#pragma once

#include "src/peft/peft_folder.h"

namespace upcast {

// Joins each tensor whose key ends in kShiftEnding to its factor. It comes after fold_scales(), when all have
// one rank and one scale.
void join_shifts(PeftExport& contents);

// Undoes join_shifts() in place. `tensors` are keyed as in the adapter's file.
void split_shifts(NamedTensors& tensors);

}  // namespace upcast
