// Leases allow only one training job per output folder, and one writer per adapter or merged model. They need
// no file locks, which some cluster file systems lack.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "dist/job.h"

namespace upcast {

class LeaseFile;

inline constexpr std::chrono::seconds kLeasePatience{20};

// Rank 0 keeps a file in the output that names its host and process, and rewrites it as a heartbeat. A lease
// whose process is gone is taken over at once. One from another host is watched for `patience`, and is taken
// over if no heartbeat comes in that time.
class OutputLease {
 public:
  // Collective. Makes the folder, and checks that every rank sees it and can write to it. Throws InputError
  // if another job holds it. Before it writes anything, it removes what killed jobs left of checkpoints and
  // of the files and folders in `written`, since that may have filled the disk.
  OutputLease(dist::Job& job, const std::filesystem::path& output,
              const std::vector<std::filesystem::path>& written = {},
              std::chrono::milliseconds patience = kLeasePatience);
  ~OutputLease();  // releases it; never communicates
  OutputLease(const OutputLease&) = delete;
  OutputLease& operator=(const OutputLease&) = delete;

  const std::filesystem::path& output() const { return output_; }
  // Throws on rank 0 if another job has taken over, as one may after this job was frozen for long.
  void check() const;

 private:
  std::filesystem::path output_;
  std::unique_ptr<LeaseFile> holder_;  // on rank 0
};

// A job that trains holds an OutputLease, and one that is killed leaves its file behind. One that fails does
// not.
bool has_lease(const std::filesystem::path& output);

// The same kind of lease, on one file or folder that several commands may write. Not collective.
class WriteLease {
 public:
  // Waits for as long as a live job holds it, calling `waiting` now and then, which may throw. Removes what
  // killed jobs left of `path`.
  explicit WriteLease(const std::filesystem::path& path, const std::function<void()>& waiting = {});
  ~WriteLease();
  WriteLease(const WriteLease&) = delete;
  WriteLease& operator=(const WriteLease&) = delete;

 private:
  std::unique_ptr<LeaseFile> holder_;
};

}  // namespace upcast
