// Brings bytes from disk to a device. The host reads into one pinned buffer while the others upload.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>

#include "dist/copy_stream.h"

namespace upcast {

class Uploader {
 public:
  static constexpr int64_t kBufferBytes = int64_t{32} << 20;
  // Writes the bytes from `offset` on into `out`.
  using Reader = std::function<void(int64_t offset, std::span<std::byte> out)>;

  explicit Uploader(at::Device device, int64_t buffer_bytes = kBufferBytes)
      : stream_(device), buffer_bytes_(buffer_bytes) {}

  // Fills `target` (uint8) once `ready`, a mark of stream(), has happened. `read` runs on this thread, so its
  // errors are this call's. Later work on the current stream follows the copies, even after an error. The
  // host waits only to get a buffer back.
  void fill(const at::Tensor& target, const c10::Event& ready, const Reader& read);

  const dist::CopyStream& stream() const { return stream_; }

 private:
  struct Buffer {
    at::Tensor bytes;
    std::optional<c10::Event> sent;
  };

  dist::CopyStream stream_;
  int64_t buffer_bytes_;
  std::array<Buffer, 4> buffers_;
  size_t turn_ = 0;
};

}  // namespace upcast
