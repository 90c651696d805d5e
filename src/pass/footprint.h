// The memory that a module needs besides its weights. Each module states its own, beside the record that it
// puts on the tape, and the memory plan adds them up.
#pragma once

#include <algorithm>
#include <cstdint>

namespace upcast {

inline constexpr int64_t kFloatBytes = 4;

struct Footprint {
  int64_t kept = 0;       // bytes per token on the tape, from forward until backward. Tests check it
  int64_t temporary = 0;  // bytes per token besides, at the peak of backward. An estimate
  int64_t scratch = 0;    // bytes at that peak which do not depend on the tokens. An estimate
  // Bytes per token that it puts in SharedTensors, with their gradients. They last for the whole round,
  // with or without recomputation.
  int64_t shared = 0;

  // Of two modules that run one after the other.
  Footprint operator+(const Footprint& other) const {
    return {kept + other.kept, std::max(temporary, other.temporary), std::max(scratch, other.scratch),
            shared + other.shared};
  }
  Footprint& operator+=(const Footprint& other) { return *this = *this + other; }
};

}  // namespace upcast
