// TensorBoard's event files: checksummed records that each hold one Event protocol buffer. The few fields
// that scalars need are encoded here, which spares the program a protobuf runtime beside LibTorch's own.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "src/support/files.h"

namespace upcast {

class EventFile {
 public:
  // Starts another file in `folder`, which tells TensorBoard to forget what earlier files hold from
  // `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void add_scalars(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);

 private:
  void write_event(int64_t step, std::string_view payload);

  File file_;
  int64_t size_ = 0;
};

}  // namespace upcast
