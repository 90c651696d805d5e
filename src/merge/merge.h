// Writes base + adapter as a Hugging Face folder, one unit at a time.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "dist/job.h"
#include "kernels/kernels.h"
#include "src/base/layout.h"
#include "src/merge/report.h"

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
};

struct MergeOptions {
  MergeConfig settings;
  uint64_t seed = 0;
  std::optional<int64_t> step;         // for the report
  Json config_patch = Json::object();  // an RFC 7396 merge patch for config.json
  Files tokenizer;                     // with the generation config. Empty: the source's files
  // The keys of that generation config which the user has set. They reach config.json even if the source's
  // generation config has the same values.
  std::set<std::string> chosen_tokens;
  // Stored tensors to leave out if they exist, such as the copy of a head that is still tied.
  std::vector<std::string> dropped;
  // Collective, and called between units: it may throw, to stop the merge. May be empty.
  std::function<void()> check_stop;
};

// Collective. Ranks read their parts of each unit and gather it; rank 0 widens, adds, rounds and writes, so
// the bytes do not depend on the number of ranks. Every rank passes edits for the same weights. A table grows
// to the last row that its slices declare. `folder` must exist, and gets every file but the report, which is
// complete on rank 0 only. On return every rank may open the folder.
MergeReport merge_model(dist::Job& job, at::Device device, const kernels::Kernels& kernels,
                        const BaseLayout& trained, const std::vector<WeightEdit>& edits,
                        const MergeOptions& options, const fs::path& folder);

// Throws InputError if merge_model would refuse these settings. It reads no weight.
void check_merge(const BaseLayout& trained, const std::vector<WeightEdit>& edits,
                 const MergeOptions& options);

}  // namespace upcast
