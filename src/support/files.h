// Reading and durable writing. Errors name the path and the system's reason: InputError when reading,
// SystemError when writing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace upcast {

namespace fs = std::filesystem;

// An open regular file. Reads and writes at different offsets may run on several threads.
class File {
 public:
  static File open(const fs::path& path);    // to read
  static File create(const fs::path& path);  // to write, emptied first
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const fs::path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, std::span<std::byte> out) const;  // all of `out`, or an error
  void for_each_chunk(const std::function<void(int64_t offset, std::span<const std::byte>)>& visit) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  // Syncs and closes. Network file systems report a full disk only here.
  void finish();

 private:
  File(int descriptor, fs::path path);
  int descriptor_;
  fs::path path_;
};

// Refuses a file of more than `max_bytes`.
std::string read_file(const fs::path& path, int64_t max_bytes);
// Throws InputError if `start`, the first bytes of `path`, shows a Git LFS pointer instead of the real file.
void refuse_lfs_pointer(const fs::path& path, std::string_view start);
// Writes and syncs in place: for files in a draft folder.
void write_file(const fs::path& path, std::string_view bytes);
// A reader, or a crash, sees the old contents or the new.
void write_file_atomically(const fs::path& path, std::string_view bytes);
// Copies the contents (through symbolic links, as the Hub's cache has), and syncs.
void copy_contents(const fs::path& from, const fs::path& to);
void make_folders(const fs::path& path);
// Makes a file's contents, or a folder's entries, durable.
void sync_path(const fs::path& path);
// Renames, and makes the new name durable.
void rename_durably(const fs::path& from, const fs::path& to);
// Whether `path` is `folder` or lies under it, after following symbolic links. Neither needs to exist.
bool is_within(const fs::path& path, const fs::path& folder);

// Whether `folder` exists, and this process may add files to it.
bool can_write_in(const fs::path& folder);

// Differs between calls, processes and hosts: for the names of temporary files.
std::string unique_token();

// Small files held in memory: their contents, by their paths within a folder.
using Files = std::map<std::string, std::string>;
void write_files(const fs::path& folder, const Files& files);

// Renames `path` to a free name in its folder, "STEM-LABEL.EXTENSION" if possible, and returns the new path.
fs::path set_aside(const fs::path& path, std::string_view label);

// The temporary files and folders of write_file_atomically and DraftFolder for `path`, in use or
// left by a kill.
std::vector<fs::path> partials_of(const fs::path& path);
// Absolute, without symbolic links or a final slash. It need not exist.
fs::path real_path(const fs::path& path);

// A folder that is filled beside its destination and appears there whole, or not at all.
class DraftFolder {
 public:
  explicit DraftFolder(const fs::path& destination);
  ~DraftFolder();  // removes the draft folder unless it was committed
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;

  const fs::path& path() const { return path_; }  // write here
  // Syncs every file, then renames. It deletes what is at the destination, so first set aside what must stay.
  void commit();
  // The same, if each file has been synced by its writer.
  void commit_synced();

 private:
  fs::path destination_;
  fs::path path_;
};

}  // namespace upcast
