// The rotary frequencies that a config asks for, in transformers' v4 and v5 spellings alike.
#pragma once

#include "src/model/settings.h"
#include "src/model/spec.h"

namespace upcast {

// The model's RoPE settings as one object that has `rope_theta`.
Json rope_parameters(const Settings& settings, double default_theta);

// `channels` is how many of each head's channels turn.
RopeSpec make_rope(const Settings& settings, const Json& parameters, int64_t channels);

}  // namespace upcast
