// Folds per-module ranks and scales into the weights, so that an exported LoRA has one rank and one scale.
// vLLM scales every module by lora_alpha / r, and llama.cpp by lora_alpha over the module's own rank, so
// either would silently misread rank_pattern, alpha_pattern or use_rslora.
#pragma once

#include "src/adapter/adapter_set.h"
#include "src/peft/peft_folder.h"

namespace upcast {

// If any module's rank is not r, or its scale not lora_alpha / r: multiplies each B by its module's
// scale over the common scale, pads the factors with zeros to the highest rank, and records how to
// undo that in contents.folding["tensors"].
void fold_scales(const AdapterSet& adapter, PeftExport& contents);

// Undoes fold_scales() in place. `tensors` are keyed as in the adapter's file.
void unfold_scales(const fs::path& folder, const PeftConfig& config, NamedTensors& tensors);

}  // namespace upcast
