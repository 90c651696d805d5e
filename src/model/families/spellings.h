// config.json can state one value under several keys, and transformers, vLLM and llama.cpp do not all take
// the same one. To settle a config is to make the spellings agree. Where two disagree, the one that
// transformers takes wins, and a value that is stated only where transformers would overlook it is written
// where it looks.
#pragma once

#include <span>

#include "src/support/json.h"

namespace upcast {

inline constexpr const char* kTrainedLength = "original_max_position_embeddings";
inline constexpr const char* kRotaryShare = "partial_rotary_factor";

struct Synonym {
  const char* own;    // the family's key
  const char* other;  // serves where that is absent
  bool other_wins = false;
};

void settle_synonyms(Json& config, std::span<const Synonym> synonyms);
// For a family with one RoPE.
void settle_rope(Json& config);
// For a family with a RoPE for each type of layer, of which rope_scaling is the full layers'.
void settle_layered_rope(Json& config);

// For a family's own rules:

// Null if absent, or if `object` is not an object.
Json value_of(const Json& object, const std::string& key);
bool states(const Json& object, const std::string& key);  // present and not null
bool is_filled(const Json& value);                        // an object with members
// Gives `key` the value, if there is one and `key` has none.
void supply(Json& object, const std::string& key, Json value);
// Gives the config its family's default `rope`, unless it states one under either key.
void supply_rope(Json& config, const Json& rope);
// Gives `key` the value, if there is one and `key` has another.
void correct(Json& object, const std::string& key, Json value);

}  // namespace upcast
