#include "kernels/kernels.h"

namespace upcast::kernels {

const Kernels& cpu_kernels() { return reference_kernels(); }

bool cpu_has_native_bf16() { return false; }

}  // namespace upcast::kernels
