// Trainable values between the ranks and the outside: loading, saving, hashing, and collecting for an export.
#pragma once

#include "src/adapter/parameters.h"
#include "src/checkpoint/checkpoint_writer.h"
#include "src/engine/platform.h"

namespace upcast {

// The group of a checkpoint's tensors that holds the factors of the base's shifts.
inline constexpr std::string_view kShiftGroup = "shift/";

// Collective. `values` gives each parameter's whole values on exactly one rank, and an undefined tensor on
// the others. The ranks sum them, so the replicas are identical on any mix of hardware.
void set_parameters(const Platform& platform, const Parameters& parameters,
                    const std::function<at::Tensor(const Parameter&, size_t index)>& values);

// Whether this rank gives the values of that parameter, where any rank could.
inline bool is_turn_of(const dist::Job& job, size_t index) {
  return static_cast<int>(index % job.size()) == job.rank();
}

// Reads this rank's share of a checkpoint's parameters, its reference's and its shifts, into memory, so that
// it no longer matters if a running job prunes the checkpoint.
NamedTensors read_share(const dist::Job& job, const Checkpoint& checkpoint);

// Collective. `share` is what read_share gave.
void set_parameters(const Platform& platform, const Parameters& parameters, const Checkpoint& checkpoint,
                    const NamedTensors& share, std::string_view group = kAdapterGroup);

// For a checkpoint, the `held` values of parameter `index` of `parameters`, or of a tensor like it. Of one
// that is divided, its replicas take turns to save their part.
SavedTensor saved_replica(const dist::Job& job, const Parameters& parameters, size_t index, std::string name,
                          const at::Tensor& held, SavedTensor::Part part);
// The values themselves, under `group`.
std::vector<SavedTensor> saved_values(const dist::Job& job, const Parameters& parameters,
                                      std::string_view group);

// Collective. A hash of the trainable values. It is the same on every rank, and however they are placed.
// Throws SystemError if two replicas of an expert differ.
std::string hash_parameters(dist::Job& job, const Parameters& parameters);

// While it lives, rank 0 has Parameter::whole of the divided parameters, in host memory.
class CollectedExperts {
 public:
  CollectedExperts(const Platform& platform, Parameters& parameters);  // collective
  ~CollectedExperts();
  CollectedExperts(const CollectedExperts&) = delete;
  CollectedExperts& operator=(const CollectedExperts&) = delete;

 private:
  Parameters& parameters_;
};

}  // namespace upcast
