// A checkpoint's manifest.json, and the checkpoints that a run's folder holds.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "src/checkpoint/checkpoint.h"

namespace upcast {

inline constexpr const char* kManifestFile = "manifest.json";

struct Manifest {
  // A contiguous range of a flattened tensor, in elements, and the rank whose file holds it.
  struct Slice {
    int64_t rank = 0;
    int64_t offset = 0;
    int64_t count = 0;
  };
  struct RankFile {
    int64_t bytes = 0;
    std::string checksum;
  };

  CheckpointState state;
  std::vector<TensorInfo> tensors;         // sorted by name
  std::vector<std::vector<Slice>> slices;  // of each tensor, in order
  std::vector<RankFile> files;             // by rank
};

std::string manifest_text(const Manifest& manifest);

std::string read_manifest_text(const fs::path& checkpoint);
// Whether the text has the checksum that it ends with. Every format version keeps this rule.
bool is_intact(std::string_view text);
// Throws InputError if it is damaged, inconsistent or from a later version.
Manifest parse_manifest(std::string_view text, const fs::path& checkpoint);
// From the manifest alone: the tensors are not verified.
CheckpointState read_state(const fs::path& checkpoint);

std::string rank_file_name(int64_t rank);
fs::path checkpoints_folder(const fs::path& output);
fs::path checkpoint_folder(const fs::path& output, int64_t step);

struct ListedCheckpoint {
  int64_t step = 0;
  fs::path folder;
};

// Oldest first. It reads only the folders' names, and verifies nothing.
std::vector<ListedCheckpoint> list_checkpoints(const fs::path& output);

// Moves a checkpoint to checkpoints/set-aside/, which Upcast never deletes, and returns its new place.
fs::path set_checkpoint_aside(const fs::path& checkpoint);

}  // namespace upcast
