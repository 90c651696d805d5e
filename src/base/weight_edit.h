// How a trained model differs from its base. A model lists the edits, and a merge applies them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "src/base/layout.h"

namespace upcast {

// A change to one declared weight, which may be one expert or some rows of a table. At most one of `delta`
// and `replacement` is set; with neither, the weight is written as it is.
struct WeightEdit {
  WeightId weight;
  // Empty, or the weight's name: in place. Another name adds that tensor, or replaces a stored one, and
  // leaves the weight's own tensor alone; slices of the table without an edit are taken as they are.
  std::string output_name;
  // From the base's values to what is added to them: both fp32, on the device, of shape part_shape() (so
  // [in, out] for a transposed request). Called once, on rank 0, and must not change its argument.
  std::function<at::Tensor(const at::Tensor& base)> delta;
  at::Tensor replacement;  // of shape part_shape(); any floating dtype and device
  bool replaces = false;   // `delta` gives the new values themselves, for those that only rank 0 has
};

struct ModelEdits {
  std::vector<WeightEdit> weights;
  std::vector<std::string> dropped;  // stored tensors to leave out if they exist, such as a tied head's copy
  NamedTensors added;                // fp32, on the host: written as they are, in place of any stored one
  std::vector<std::string> other_modules;  // as in ModelSpec
  Json config_patch = Json::object();      // an RFC 7396 merge patch for config.json, or its text_config
  Json outer_settings = Json::object();    // replace those at the top of config.json. Null removes one
};

}  // namespace upcast
