#include "src/support/hash.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <new>

namespace upcast {

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

Hasher& Hasher::add_bytes(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Hasher& Hasher::add(std::string_view text) {
  return add(std::ssize(text)).add_bytes(std::as_bytes(std::span(text)));
}

Hasher& Hasher::add(int64_t number) {
  return add_bytes(std::as_bytes(std::span(&number, 1)));
}

uint64_t Hasher::digest() const {
  return XXH3_64bits_digest(state_.get());
}

std::string Hasher::hex() const {
  return fmt::format("{:016x}", digest());
}

std::string hash_hex(std::string_view bytes) {
  return Hasher().add_bytes(std::as_bytes(std::span(bytes))).hex();
}

std::string hash_file(const fs::path& path, void (*before_chunk)()) {
  Hasher hasher;
  File::open(path).for_each_chunk([&](int64_t, std::span<const std::byte> chunk) {
    if (before_chunk) before_chunk();
    hasher.add_bytes(chunk);
  });
  return hasher.hex();
}

std::string hash_files(const Files& files) {
  Hasher hasher;
  for (const auto& [name, contents] : files) hasher.add(name).add(contents);
  return hasher.hex();
}

}  // namespace upcast
