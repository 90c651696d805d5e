// train.trace: when each rank ran each stage, in the Trace Event format that Perfetto opens.
#pragma once

#include <chrono>
#include <string>

#include "dist/communicator.h"
#include "kernels/ranges.h"
#include "src/support/files.h"
#include "src/support/json.h"

namespace upcast {

class Trace {
 public:
  // Collective. Each span waits for the device as it ends, so that it measures the work and not its launch.
  Trace(dist::Job& job, dist::Communicator& world);

  // Collective. The file's text on rank 0, and nothing on the others.
  std::string text() const;

  // Covers its own lifetime: always as an NVTX range, and in `trace` unless that is null.
  class Span {
   public:
    Span(Trace* trace, std::string name);
    ~Span() noexcept(false);
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

   private:
    Trace* trace_;
    std::string name_;
    kernels::Range range_;
    double start_ = 0;
  };

 private:
  double microseconds() const;

  dist::Job& job_;
  dist::Communicator& world_;
  std::chrono::steady_clock::time_point start_;
  Json events_ = Json::array();
};

}  // namespace upcast
