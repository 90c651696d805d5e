// The rotary frequencies that a config asks for, in transformers' v4 and v5 spellings alike.
#pragma once

#include "src/model/families/hf_config.h"
#include "src/model/spec.h"

namespace upcast {

// The model's RoPE settings as one object that has `rope_theta`.
Json rope_parameters(const HfConfig& config, double default_theta);

// Unless `may_be_partial`, a config that applies RoPE to only part of a head is refused.
RopeSpec make_rope(const HfConfig& config, const Json& parameters, int64_t head_dim, bool may_be_partial);

}  // namespace upcast
