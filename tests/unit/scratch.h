// For tests that write files and expect refusals.
#pragma once

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <functional>
#include <string>

#include "src/support/error.h"
#include "src/support/files.h"

namespace upcast {

class ScratchFolder {
 public:
  ScratchFolder() { make_folders(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

  fs::path write(const fs::path& name, std::string_view contents) const {
    make_folders((path_ / name).parent_path());
    write_file(path_ / name, contents);
    return path_ / name;
  }

 private:
  fs::path path_ = fs::canonical(fs::temp_directory_path()) / ("upcast-test-" + unique_token());
};

// While it lives, no file of this process can grow past `bytes`: writes fail as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    std::signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  ~FileSizeLimit() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

// The message that `action` fails with.
template <class Expected = InputError>
std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  ADD_FAILURE() << "it was accepted";
  return "";
}

inline std::string contents_of(const fs::path& file) {
  return read_file(file, 1 << 30);
}

}  // namespace upcast
