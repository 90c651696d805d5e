// Expert parallelism, as stages and their drivers see it: a group of ranks divides each layer's experts among
// them, and tokens travel to their experts and back.
#pragma once

#include <c10/core/Device.h>

#include "dist/placement.h"

namespace upcast {

namespace dist {
class Communicator;
class Job;
}  // namespace dist
struct StagePass;

struct ExpertGroup {
  // At once, a rank takes up to this many times the rows that one micro-batch sends. Any more come in further
  // waves, so no routing can exhaust its memory.
  static constexpr int64_t kHeadroom = 2;

  dist::Share share;
  // A pass that is only asked for footprints has none of the rest.
  int64_t tokens = 0;  // of the largest micro-batch that the memory plan expects
  dist::Communicator* ranks = nullptr;
  dist::Job* job = nullptr;
  c10::Device device = c10::kCPU;
};

// A layer of experts, for a rank that has no micro-batch where others of its group have one. Each call
// matches one of their forward or backward passes, and reads neither a batch nor tokens from `pass`.
class ExpertHost {
 public:
  virtual ~ExpertHost() = default;
  virtual void serve_forward(const StagePass& pass) const = 0;
  virtual void serve_backward(const StagePass& pass) const = 0;
};

}  // namespace upcast
