// The ranks that hold the same trainable values, for each region of an adapter set's buffers.
#pragma once

#include "dist/mesh.h"
#include "src/adapter/parameters.h"

namespace upcast {

inline int replica_count(const dist::Mesh& mesh, Parameters::Region region) {
  return region == Parameters::kCommon ? mesh.shape().ranks() : mesh.shape().size(dist::Axis::expert_replica);
}

// Collective the first time, as Mesh::group() is.
inline dist::Communicator& replicas_of(dist::Mesh& mesh, Parameters::Region region) {
  return region == Parameters::kCommon ? mesh.world() : mesh.group(dist::Axis::expert_replica);
}

}  // namespace upcast
