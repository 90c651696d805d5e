#include "src/support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <utility>
#include <vector>

#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

std::string reason() {
  return std::generic_category().message(errno);
}

[[noreturn]] void fail_to_write(const fs::path& path) {
  const bool full = errno == ENOSPC || errno == EDQUOT;
  throw SystemError("cannot write {}: {}{}", path.string(), reason(),
                    full ? ". Free some space and run the command again" : "");
}

// Some file systems cannot sync, folders above all, and say so with EINVAL.
bool sync_descriptor(int descriptor) {
  return ::fsync(descriptor) == 0 || errno == EINVAL;
}

fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

bool is_mount_point(const fs::path& folder) {
  struct stat inner{};
  struct stat outer{};
  return ::stat(folder.c_str(), &inner) == 0 && ::stat(folder.parent_path().c_str(), &outer) == 0 &&
         inner.st_dev != outer.st_dev;
}

}  // namespace

File::File(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw InputError("cannot read {}: {}", path.string(), reason());
  File file(descriptor, path);
  struct stat status{};
  if (::fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    throw InputError("cannot read {}: it is not a regular file", path.string());
  }
  return file;
}

File File::create(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_to_write(path);
  return {descriptor, path};
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) throw InputError("cannot read {}: {}", path_.string(), reason());
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw InputError("cannot read {}: {}", path_.string(), reason());
    if (count == 0) throw InputError("cannot read {}: it ends early, at byte {}", path_.string(), size());
    offset += count;
    out = out.subspan(count);
  }
}

void File::for_each_chunk(const std::function<void(int64_t, std::span<const std::byte>)>& visit) const {
  const int64_t total = size();
  std::vector<std::byte> buffer(std::min<int64_t>(total, 4 << 20));
  for (int64_t offset = 0; offset < total; offset += std::ssize(buffer)) {
    const auto chunk = std::span(buffer).first(std::min(std::ssize(buffer), total - offset));
    read(offset, chunk);
    visit(offset, chunk);
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_write(path_);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::finish() {
  if (!sync_descriptor(descriptor_) || ::close(std::exchange(descriptor_, -1)) != 0) fail_to_write(path_);
}

std::string read_file(const fs::path& path, int64_t max_bytes) {
  const File file = File::open(path);
  const int64_t size = file.size();
  if (size > max_bytes) {
    throw InputError("{} is {}, over the limit of {} for such a file", path.string(), human_bytes(size),
                     human_bytes(max_bytes));
  }
  std::string contents(size, '\0');
  file.read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

void refuse_lfs_pointer(const fs::path& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs")) return;
  throw InputError("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder",
                   path.string());
}

void write_file(const fs::path& path, std::string_view bytes) {
  File file = File::create(path);
  file.write(0, std::as_bytes(std::span(bytes)));
  file.finish();
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  const fs::path temporary =
      path.parent_path() / fmt::format(".{}.partial-{}", path.filename().string(), unique_token());
  try {
    write_file(temporary, bytes);
    rename_durably(temporary, path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

void copy_contents(const fs::path& from, const fs::path& to) {
  const File source = File::open(from);
  File copy = File::create(to);
  source.for_each_chunk([&](int64_t offset, std::span<const std::byte> chunk) { copy.write(offset, chunk); });
  copy.finish();
}

void make_folders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw SystemError("cannot make the folder {}: {}", path.string(), error.message());
}

void sync_path(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_to_write(path);
  const bool synced = sync_descriptor(descriptor);
  const int cause = errno;
  ::close(descriptor);
  errno = cause;
  if (!synced) fail_to_write(path);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    throw SystemError("cannot rename {} to {}: {}", from.string(), to.string(), reason());
  }
  sync_path(fs::absolute(to).parent_path());
}

bool is_within(const fs::path& path, const fs::path& folder) {
  const fs::path inner = resolved(path);
  const fs::path outer = resolved(folder);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

std::string unique_token() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

StagedFolder::StagedFolder(const fs::path& destination, std::string marker)
    : destination_(resolved(destination)), marker_(std::move(marker)) {
  check_destination();
  const fs::path parent = destination_.parent_path();
  make_folders(parent);
  // What a killed job left behind may be as large as a model.
  const std::string prefix = fmt::format(".{}.partial-", destination_.filename().string());
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(parent, ignored)) {
    if (entry.path().filename().string().starts_with(prefix)) fs::remove_all(entry.path(), ignored);
  }
  staging_ = parent / (prefix + unique_token());
  make_folders(staging_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

void StagedFolder::check_destination() const {
  if (!fs::exists(destination_)) return;
  if (is_mount_point(destination_)) {
    throw InputError("{} is a mount point, which cannot be replaced in one step. Name a folder inside it",
                     destination_.string());
  }
  if (fs::is_directory(destination_)) {
    if (fs::is_empty(destination_)) return;
    if (!marker_.empty() && fs::exists(destination_ / marker_)) return;
  }
  throw InputError("{} already exists{}, so it is left alone. Move it away, or choose another folder",
                   destination_.string(), marker_.empty() ? "" : " and Upcast did not write it");
}

void StagedFolder::commit() {
  for (const auto& entry : fs::recursive_directory_iterator(staging_)) sync_path(entry.path());
  sync_path(staging_);
  check_destination();
  if (!fs::exists(destination_)) {
    rename_durably(staging_, destination_);
    return;
  }
  if (::renameat2(AT_FDCWD, staging_.c_str(), AT_FDCWD, destination_.c_str(), RENAME_EXCHANGE) == 0) {
    sync_path(destination_.parent_path());
  } else {
    // NFS cannot exchange. Between these two renames both versions exist, under other names.
    const fs::path replaced = destination_.string() + ".replaced-" + unique_token();
    rename_durably(destination_, replaced);
    rename_durably(staging_, destination_);
    staging_ = replaced;
  }
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

}  // namespace upcast
