#include "src/model/tables/slice_rows.h"

#include "src/model/layers/block.h"

namespace upcast {

int64_t rows_per_slice(const ModelSpec& spec, int64_t width) {
  constexpr int64_t kMultiple = 256;
  constexpr int64_t kFewest = 4096;
  const int64_t rows = count_projection_weights(spec, spec.decoder.blocks.back()) / width;
  return std::max(kFewest, rows / kMultiple * kMultiple);
}

}  // namespace upcast
