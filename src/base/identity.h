// Tells whether two model folders hold the same model, exactly or in another precision.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "dist/job.h"
#include "src/base/layout.h"

namespace upcast {

// It holds no path, so an adapter can carry it. All but `sampled` may be empty, if they are not known.
struct BaseIdentity {
  std::string sampled;  // BaseSource::fingerprint(): the config, and pieces of every tensor
  std::string weights;  // a hash of every byte of every tensor
  std::string formats;  // a hash of the tensors' names and dtypes
  // What else must agree between two precisions of a model, by name. The caller of identify_base fills it in.
  std::map<std::string, std::string> settings;

  struct Sample {
    bool quantised = false;
    std::vector<float> values;
  };
  std::map<std::string, Sample> samples;  // a few values of a few weights, by name

  Json json() const;
  static BaseIdentity from_json(const Json& json);
};

// Collective: the ranks share the hashing. `layout` declares the model's weights under Storage::automatic,
// and `sampled` is its source's fingerprint. A saved base gives what it has recorded.
BaseIdentity identify_base(dist::Job& job, const BaseLayout& layout, std::string sampled);

enum class Likeness {
  same,
  equivalent,  // the same weights in another precision, or under a config that is spelt otherwise
  other,
};

Likeness compare_bases(const BaseIdentity& first, const BaseIdentity& second);

}  // namespace upcast
