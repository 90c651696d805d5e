#include "src/data/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <climits>

#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/support/signals.h"

namespace upcast {
namespace {

constexpr const char* kFactsFile = "facts.json";
constexpr const char* kHashesFile = "hashes.json";
constexpr const char* kBuilderFile = "builder";
constexpr std::string_view kPartial = ".partial-";
constexpr int64_t kMaxListBytes = int64_t{1} << 26;

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

fs::path partial_name(const fs::path& entry) {
  return fmt::format("{}{}{}", entry.string(), kPartial, unique_token());
}

// An exclusive lock on a file, which the system releases when its process dies.
class Lock {
 public:
  Lock(const fs::path& file, int flags)
      : descriptor_(::open(file.c_str(), O_RDWR | O_CLOEXEC | flags, 0666)),
        held_(descriptor_ >= 0 && flock(descriptor_, LOCK_EX | LOCK_NB) == 0) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  bool held() const { return held_; }

 private:
  int descriptor_;
  bool held_;
};

// Where an entry is built. Its builder locks a file in it, and writes its host's name there.
class Workspace {
 public:
  explicit Workspace(const fs::path& entry) : folder_(partial_name(entry)) {
    make_folders(contents());
    if (lock_.emplace(folder_ / kBuilderFile, O_CREAT).held())
      write_file(folder_ / kBuilderFile, host_name());
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    lock_.reset();  // NFS cannot remove an open file
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }
  fs::path contents() const { return folder_ / "entry"; }
  fs::path bin() const { return folder_ / "damaged"; }

 private:
  fs::path folder_;
  std::optional<Lock> lock_;
};

// On cluster file systems a lock is often visible only on its own host. So a workspace from another host
// counts as abandoned once nothing in it has been written for an hour.
bool is_abandoned(const fs::path& workspace) {
  const fs::path builder = workspace / kBuilderFile;
  if (fs::is_regular_file(builder) && read_file(builder, kMaxListBytes) == host_name())
    return Lock(builder, 0).held();
  auto latest = fs::last_write_time(workspace);
  for (const auto& file : fs::recursive_directory_iterator(workspace))
    latest = std::max(latest, file.last_write_time());
  return fs::file_time_type::clock::now() - latest > std::chrono::hours(1);
}

void sweep(const fs::path& folder) {
  std::error_code ignored;
  for (const auto& item : fs::directory_iterator(folder, ignored)) {
    if (item.path().filename().string().find(kPartial) == std::string::npos) continue;
    try {
      if (is_abandoned(item.path())) fs::remove_all(item.path());
    } catch (const std::runtime_error&) {  // it has just been finished, or is another user's
      continue;
    }
  }
}

// The training data can be recovered from a token store, so the default cache is closed to other users. A
// cache_dir that the user chose is left alone, because it may be meant for sharing.
void keep_default_cache_private(const Config& config) {
  if (config.cache_dir != default_cache_dir(config.output)) return;
  const bool is_new = !fs::exists(config.cache_dir);
  const fs::path stores = config.cache_dir / "stores";
  const auto restrict = [](const fs::path& folder) {
    make_folders(folder);
    constexpr fs::perms kOthers = fs::perms::group_all | fs::perms::others_all;
    if ((fs::status(folder).permissions() & kOthers) == fs::perms::none) return;
    std::error_code error;
    fs::permissions(folder, kOthers, fs::perm_options::remove, error);
    if (!error) return;
    throw InputError("cannot keep other users out of the cache {}: {}. Name a cache of your own in cache_dir",
                     folder.string(), error.message());
  };
  if (is_new || config.cache_dir.filename() == "upcast") restrict(config.cache_dir);
  restrict(stores);
}

std::string list_hashes(const fs::path& folder) {
  std::map<std::string, std::string> hashes;
  for (const auto& file : fs::recursive_directory_iterator(folder)) {
    const std::string name = file.path().lexically_relative(folder).string();
    if (file.is_regular_file() && name != kHashesFile)
      hashes[name] = hash_file(file.path(), obey_stop_signal);
  }
  return Json(hashes).dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_whole(const fs::path& entry) {
  try {
    return read_file(entry / kHashesFile, kMaxListBytes) == list_hashes(entry);
  } catch (const StoppedError&) {
    throw;
  } catch (const std::runtime_error&) {  // a file that is gone or cannot be read
    return false;
  }
}

}  // namespace

void open_cache(const Config& config) {
  keep_default_cache_private(config);
  for (const char* kind : {"stores", "tokenizers"}) sweep(config.cache_dir / kind);
}

void require_entry(const fs::path& entry, const std::function<Json(const fs::path&)>& build) {
  const bool existed = fs::exists(entry);
  if (is_whole(entry)) return;
  if (existed) info("The cache's entry {} has lost or changed a file, and is built again", entry.string());

  const Workspace workspace(entry);
  const fs::path folder = workspace.contents();
  write_file(folder / kFactsFile, build(folder).dump());
  write_file(folder / kHashesFile, list_hashes(folder));

  // Nothing needs a sync, since a crash can only leave an entry that fails the check above.
  std::error_code error;
  if (existed && !is_whole(entry)) fs::rename(entry, workspace.bin(), error);
  fs::rename(folder, entry, error);
  if (error && !is_whole(entry))
    throw SystemError("cannot put {} in the cache: {}", entry.string(), error.message());
}

Json read_entry_facts(const fs::path& entry) {
  return read_json(entry / kFactsFile);
}

}  // namespace upcast
