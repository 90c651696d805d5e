// How an adapter names its base to the world, without saying whose machine it was trained on.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace upcast {

// The sum of every `stride`th byte of each model*.safetensors: what a line of Python can tell models apart
// by.
struct SampleSum {
  int64_t stride = 1;
  int64_t sum = 0;
};

struct PublishedBase {
  enum class Kind { hub, path, folder_name };
  Kind kind = Kind::path;
  std::string name;  // of a folder, with "*" where it had the user's name
  std::string revision;
  // What helps to find a folder_name again.
  int64_t depth = 0;                 // the folders above it, with the root
  std::optional<SampleSum> weights;  // absent if it has gone
};

// `model` is a Hub id or an absolute path. A snapshot in a Hub cache gives its id and commit, and a path that
// lies under a home folder or names the user gives its last part.
PublishedBase publish_base(const std::string& model, const std::string& revision);

}  // namespace upcast
