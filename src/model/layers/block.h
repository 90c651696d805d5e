// A transformer block: sublayers, each one or more branches with their norms and a residual addition.
#pragma once

#include "src/model/builder.h"

namespace upcast {

std::unique_ptr<Stage> make_block(Builder& builder, const BlockSpec& spec);

// How many values the weights of a block's projections have. It reads no file.
int64_t count_projection_weights(const ModelSpec& model, const BlockSpec& block);

}  // namespace upcast
