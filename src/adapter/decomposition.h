// PiSSA and LoftQ: a LoRA whose factors start from an SVD of its weight, or of what quantising loses of it.
#pragma once

#include "kernels/kernels.h"
#include "src/adapter/adapter_set.h"

namespace upcast {

// Whether the adapter starts in one of those ways.
bool is_decomposed(const AdapterConfig& config);
// Whether the frozen weights then have a WeightShift. LoftQ's first iteration quantises them as they are.
bool shifts_base(const AdapterConfig& config);

// Added to the name of a LoRA's factor, it names the same factor of the module's shift.
inline constexpr const char* kShiftEnding = ".subtracted";

// Throws InputError if the set adapts something that cannot start so. `is_new`: it has no values yet.
void check_decomposable(const AdapterSet& set, const BaseLayout& layout, bool is_new);

struct Factors {
  at::Tensor a;  // [r, in]
  at::Tensor b;  // [out, r]
};

WeightShift shift_by(const Factors& factors, const AdapterSet& set, const LoraModule& lora);

// The factors of the set's shifts in `source`, by their names. Empty if it has none.
NamedTensors shift_factors(const AdapterSet& set, const BaseSource& source);

struct Decomposition {
  Factors start;
  Factors shift;  // what the frozen weight gives up
};

// Computes on `device`, and gives fp32 on the host. `layout` is the model's, whose shifts it ignores.
Decomposition decompose(const AdapterSet& set, const LoraModule& lora, const BaseLayout& layout,
                        const kernels::Kernels& kernels, at::Device device, uint64_t seed);

}  // namespace upcast
