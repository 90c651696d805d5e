// The rotary frequencies that a config asks for, in transformers' v4 and v5 spellings alike.
#pragma once

#include "src/model/families/hf_config.h"
#include "src/model/spec.h"

namespace upcast {

// The model's RoPE settings as one object that has `rope_theta`.
Json rope_parameters(const HfConfig& config, double default_theta, double default_share = 1);

// Unless `may_be_partial`, a config that applies RoPE to only part of a head is refused.
RopeSpec make_rope(const HfConfig& config, const Json& parameters, int64_t head_dim, bool may_be_partial);

// For a family with a RoPE for each type of layer: that of `layer_type`, as one object. `theta` serves where
// it has none. rope_scaling is the full layers'.
Json rope_of_layer_type(const HfConfig& config, const std::string& layer_type, double theta);

// By how much YaRN sharpens attention, for one of its mscale settings.
double yarn_sharpening(double factor, double mscale);

}  // namespace upcast
