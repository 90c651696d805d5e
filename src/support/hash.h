// XXH3, 64 bits, for checksums and fingerprints. It detects accidents, not forgery.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "src/support/files.h"

struct XXH3_state_s;

namespace upcast {

class Hasher {
 public:
  Hasher();

  Hasher& add_bytes(std::span<const std::byte> bytes);
  // Text goes in with its length, so "ab", "c" and "a", "bc" differ.
  Hasher& add(std::string_view text);
  Hasher& add(int64_t number);

  uint64_t digest() const;
  std::string hex() const;  // 16 digits

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// The hash of the bytes alone, without a length prefix: what `xxhsum -H3` prints.
std::string hash_hex(std::string_view bytes);
// `before_chunk` may throw, to end the work on a large file.
std::string hash_file(const std::filesystem::path& path, void (*before_chunk)() = nullptr);
// A hash of the files' names and contents.
std::string hash_files(const Files& files);

}  // namespace upcast
