// What the writer and the reader of a saved base agree on. docs/merging.md specifies the format.
#pragma once

#include <fmt/format.h>

#include <span>
#include <string>

#include "src/support/hash.h"

namespace upcast::saved_format {

constexpr const char* kManifest = "base.json";
constexpr int kFormatVersion = 1;
constexpr int64_t kMaxManifestBytes = int64_t{256} << 20;
// Ranks read parts of tensors, so there is a checksum for every piece of this many bytes.
constexpr int64_t kPieceBytes = 1 << 20;

inline std::string file_name(size_t rank) {
  return fmt::format("rank-{:05}.h5", rank);
}

inline int64_t checksum(std::span<const std::byte> bytes) {
  return static_cast<int64_t>(Hasher().add_bytes(bytes).digest());
}

}  // namespace upcast::saved_format
