// A declared matrix, in the terms in which a codec says whether other programs can read it.
#pragma once

#include "src/base/codecs/codec.h"
#include "src/base/layout.h"

namespace upcast {

inline bool is_expert(const WeightRequest& request) {
  return request.name.find(".experts.") != std::string::npos;
}

inline ProjectionFacts projection_facts(const WeightRequest& request) {
  const std::vector<int64_t> shape = request.part_shape();
  return {.out = shape.at(request.transposed ? 1 : 0),
          .in = shape.at(request.transposed ? 0 : 1),
          .transposed = request.transposed,
          .expert = is_expert(request),
          .fused = request.expert >= 0,
          .t5_output = request.name.ends_with(".DenseReluDense.wo.weight")};
}

}  // namespace upcast
