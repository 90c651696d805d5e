// A transformer block: sublayers, each a branch with its norms and a residual addition.
#pragma once

#include "src/model/builder.h"

namespace upcast {

std::unique_ptr<Stage> make_block(Builder& builder, const BlockSpec& spec);

}  // namespace upcast
