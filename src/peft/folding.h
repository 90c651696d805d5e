// LoRA with one rank and one scale. vLLM scales every module by lora_alpha / r, and llama.cpp by lora_alpha
// over the module's own rank, so either would misread rank_pattern, alpha_pattern or use_rslora in silence.
#pragma once

#include "src/adapter/adapter_set.h"
#include "src/peft/peft_folder.h"

namespace upcast {

// Where the settings give any module another scale or rank than the plain ones: multiplies each B by its
// module's ratio, pads the factors with zeros to the highest rank, and says in contents.folding["tensors"]
// how to undo that.
void fold_scales(const AdapterSet& adapter, PeftExport& contents);

// Gives back the tensors that trained, under their keys in the file.
void unfold_scales(const fs::path& folder, const PeftConfig& config, NamedTensors& tensors);

}  // namespace upcast
