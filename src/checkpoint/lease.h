// One job per output folder, on file systems with or without locks.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>

#include "dist/job.h"

namespace upcast {

// Rank 0 keeps a file in the output that names its host and process, and rewrites it as a heartbeat. A lease
// whose process is gone is taken over at once. One from another host is watched for `patience`, and is taken
// over if its heart does not beat.
class OutputLease {
 public:
  // Collective. Makes the folder, and checks that every rank sees it and can write to it. Throws InputError
  // if another job holds it.
  OutputLease(dist::Job& job, const std::filesystem::path& output,
              std::chrono::milliseconds patience = std::chrono::seconds(20));
  ~OutputLease();  // releases it; never communicates
  OutputLease(const OutputLease&) = delete;
  OutputLease& operator=(const OutputLease&) = delete;

  const std::filesystem::path& output() const { return output_; }
  // Throws on rank 0 if another job has taken over, as one may after this job was frozen for long.
  void check() const;

 private:
  class Holder;
  std::filesystem::path output_;
  std::unique_ptr<Holder> holder_;  // on rank 0
};

}  // namespace upcast
