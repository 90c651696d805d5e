// checkpoint.save_base: a copy of the base inside the run, as it is trained against.
#pragma once

#include <optional>

#include "dist/job.h"
#include "kernels/kernels.h"
#include "src/base/identity.h"
#include "src/base/layout.h"

namespace upcast {

// Whether `folder` holds a saved base, for BaseSource::from_saved.
bool has_saved_base(const fs::path& folder);

// Whether the saved base in `folder` is `base`, if that is known, in `storage`. With `needs_original`,
// loading must have rounded none of its tensors.
bool saved_base_serves(const fs::path& folder, const std::optional<BaseIdentity>& base, Storage storage,
                       bool needs_original);

// Collective and atomic. Each rank writes one HDF5 file. Does nothing if `folder` already holds this model
// in this storage, and sets aside a saved base that is another. Weights that loading quantises are quantised
// on `device`. If the folder `sibling` holds the same, its files are linked instead, where the file system
// has hard links. Either folder can then be deleted without harm to the other.
void save_base(dist::Job& job, at::Device device, const kernels::Kernels& kernels, const BaseLayout& layout,
               const fs::path& folder, const BaseIdentity& base, const fs::path& sibling = {});

}  // namespace upcast
