// A tiny model's token table is one slice. With this, it has slices of UPCAST_TABLE_SLICE_ROWS rows.
#include "src/model/tables/slice_rows.h"

#include <cstdlib>
#include <stdexcept>

int64_t upcast::rows_per_slice(const ModelSpec& /*spec*/, int64_t /*width*/) {
  const char* rows = std::getenv("UPCAST_TABLE_SLICE_ROWS");
  if (rows == nullptr) throw std::logic_error("this build of upcast needs UPCAST_TABLE_SLICE_ROWS");
  return std::stoll(rows);
}
