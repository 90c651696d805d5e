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

std::string partial_prefix(const fs::path& path) {
  return fmt::format(".{}.partial-", path.filename().string());
}

fs::path new_partial(const fs::path& path) {
  return path.parent_path() / (partial_prefix(path) + unique_token());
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
  const fs::path temporary = new_partial(path);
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
  const fs::path inner = real_path(path);
  const fs::path outer = real_path(folder);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool can_write_in(const fs::path& folder) {
  return ::access(folder.c_str(), W_OK) == 0;
}

std::string unique_token() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

void write_files(const fs::path& folder, const Files& files) {
  for (const auto& [name, contents] : files) {
    make_folders((folder / name).parent_path());
    write_file(folder / name, contents);
  }
}

fs::path set_aside(const fs::path& path, std::string_view label) {
  const bool is_folder = fs::is_directory(path);
  const std::string stem = (is_folder ? path.filename() : path.stem()).string();
  const std::string extension = is_folder ? "" : path.extension().string();
  for (int number = 1;; ++number) {
    const std::string suffix = number == 1 ? "" : fmt::format("-{}", number);
    fs::path place = path.parent_path() / fmt::format("{}-{}{}{}", stem, label, suffix, extension);
    if (fs::exists(fs::symlink_status(place))) continue;
    rename_durably(path, place);
    return place;
  }
}

std::vector<fs::path> partials_of(const fs::path& path) {
  std::vector<fs::path> partials;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path.parent_path(), ignored)) {
    if (entry.path().filename().string().starts_with(partial_prefix(path))) partials.push_back(entry.path());
  }
  return partials;
}

fs::path real_path(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

DraftFolder::DraftFolder(const fs::path& destination)
    : destination_(real_path(destination)), path_(new_partial(destination_)) {
  if (is_mount_point(destination_)) {
    throw InputError("{} is a mount point, which cannot be replaced in one step. Name a folder inside it",
                     destination_.string());
  }
  make_folders(path_);
}

DraftFolder::~DraftFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void DraftFolder::commit() {
  for (const auto& entry : fs::recursive_directory_iterator(path_)) sync_path(entry.path());
  commit_synced();
}

void DraftFolder::commit_synced() {
  sync_path(path_);
  if (!fs::exists(destination_)) {
    rename_durably(path_, destination_);
    return;
  }
  if (::renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, destination_.c_str(), RENAME_EXCHANGE) == 0) {
    sync_path(destination_.parent_path());
  } else {
    // NFS cannot exchange. Between these two renames both versions exist, under other names.
    const fs::path replaced = destination_.string() + ".replaced-" + unique_token();
    rename_durably(destination_, replaced);
    rename_durably(path_, destination_);
    rename_durably(replaced, path_);
  }
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace upcast
