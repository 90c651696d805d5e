// Converts between an adapter set and PEFT's representation of the same adapter, where the two differ.
#pragma once

#include "src/model/model.h"
#include "src/peft/peft_tensors.h"

namespace upcast {

// Throws InputError if PEFT could not load the set once it is trained.
void check_exportable(const Model& model, const AdapterSet& set);

// The set's tensors, and settings under which PEFT loads them and computes the same.
PeftExport peft_export(const Model& model, const AdapterSet& set);

// PEFT saves copies of some frozen tensors too, and loading puts them in the base's place. Throws InputError
// if the file has one that differs from the base, or any other tensor that the set has no use for.
void check_unused(const Model& model, const AdapterSet& set, const StartingTensors& tensors);

}  // namespace upcast
