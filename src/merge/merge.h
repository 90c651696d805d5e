// Writes base + adapter as a Hugging Face folder, one unit at a time.
#pragma once

#include <functional>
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
  fs::path tokenizer;                  // its files take the place of the source's tokenizer; may be empty
  // Stored tensors to leave out if they exist, such as the copy of a head that is still tied.
  std::vector<std::string> dropped;
  std::vector<fs::path> protected_folders;  // besides the source: the output may not be or contain one
};

// Throws InputError if merge.output is, or contains, the source or a protected folder; if it holds anything
// but an earlier merge; or if it holds one and merge.overwrite is off. Cheap, so a run can ask before
// training.
void check_merge_output(const BaseSource& source, const MergeOptions& options);

// Collective and atomic. Ranks read their parts of each unit and gather it; rank 0 widens, adds, rounds and
// writes, so the bytes do not depend on the number of ranks. Every rank passes edits for the same weights. A
// table grows to the last row that its slices declare. The report is complete on rank 0 only; on return every
// rank may open the folder.
MergeReport merge_model(dist::Job& job, at::Device device, const kernels::Kernels& kernels,
                        const BaseLayout& trained, const std::vector<WeightEdit>& edits,
                        const MergeOptions& options);

}  // namespace upcast
