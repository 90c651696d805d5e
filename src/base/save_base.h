// checkpoint.save_base: a copy of the base inside the run, as it is trained against.
#pragma once

#include "dist/job.h"
#include "kernels/kernels.h"
#include "src/base/identity.h"
#include "src/base/layout.h"

namespace upcast {

// Whether `folder` holds a saved base, for BaseSource::from_saved.
bool has_saved_base(const fs::path& folder);

// Collective and atomic. Each rank writes one HDF5 file. Does nothing if `folder` already holds this model
// in this storage, and sets aside a saved base that is another. Weights that loading quantises are quantised
// on `device`.
void save_base(dist::Job& job, at::Device device, const kernels::Kernels& kernels, const BaseLayout& layout,
               const fs::path& folder, const BaseIdentity& base);

}  // namespace upcast
