// Where each frozen weight lies. A model declares its weights in units; a unit is one byte buffer, sharded
// over the ranks and gathered whole.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/matrix.h"

namespace upcast {

enum class WeightRole {
  projection,  // the only role that is quantised while loading
  other,       // embeddings, heads, routers, norms and biases
};

struct WeightRequest {
  std::string name;            // the tensor's name in the model's files
  std::vector<int64_t> shape;  // what the config implies for that tensor; any other is refused
  WeightRole role = WeightRole::other;
  bool transposed = false;  // stored [in, out]
  int64_t expert = -1;      // of a tensor [experts, out, in], this matrix alone
  // Of a table, `row_count` rows alone (-1: all). Rows past the stored ones, as new tokens have, are zero.
  int64_t first_row = 0;
  int64_t row_count = -1;
};

struct WeightId {
  int unit = -1;
  int index = -1;
  explicit operator bool() const { return unit >= 0; }
  auto operator<=>(const WeightId&) const = default;
};

}  // namespace upcast
