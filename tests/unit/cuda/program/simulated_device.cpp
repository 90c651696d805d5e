// Linked with the objects of the upcast program, this makes it train through cuda_kernels() on the simulator.
// The CUDA operations are stricter about layouts than the CPU's, so only whole runs show that the engine
// meets them.
#include <cstdio>

#include "kernels/kernels.h"
#include "kernels/ranges.h"

namespace upcast::kernels {

const Kernels& tuned_kernels(at::Device /*device*/) {
  std::fputs("The CUDA kernels run on a simulator.\n", stderr);
  return cuda_kernels();
}

// The real ones lie beside the real GPU's functions, which the simulator replaces.
void push_range(const char* /*name*/) {}
void pop_range() {}

}  // namespace upcast::kernels
