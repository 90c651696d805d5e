// Finds, verifies and reads checkpoints. checkpoint_writer.h writes them, in
// the format of docs/checkpoints.md.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dist/job.h"
#include "src/config/config.h"
#include "src/formats/tensor_source.h"
#include "src/support/files.h"
#include "src/support/json.h"

namespace upcast {

// Content hashes, keyed by what was hashed, such as "data.train" or "model.tokenizer".
using Fingerprints = std::map<std::string, std::string>;

// The group of a checkpoint's tensors that holds the parameters.
inline constexpr std::string_view kAdapterGroup = "adapter/";
// And the values that they started with, if those make the objective's reference model.
inline constexpr std::string_view kReferenceGroup = "reference/";
// Every rank needs the whole of these two. The second holds the tokenizer's files, as bytes.
inline constexpr std::string_view kReferenceValuesGroup = "reference_logps/";
inline constexpr std::string_view kTokenizerGroup = "tokenizer/";

// All that a checkpoint holds besides tensors. It is the same on every rank; rank 0's is stored.
struct CheckpointState {
  static constexpr int kFormatVersion = 2;

  int64_t step = 0;
  std::optional<double> eval_loss;  // if evaluated at this step
  Json settings = Json::object();   // result_settings()
  Fingerprints fingerprints;
  Json trainer = Json::object();   // Progress; finite doubles come back exactly
  Json resolved = Json::object();  // the rest of the RunRecord
  int format_version = kFormatVersion;

  // The step with the lowest evaluation loss so far.
  std::optional<int64_t> best_step() const;
};

// A verified checkpoint. A tensor can be read whole or by range, however many ranks wrote it.
class Checkpoint : public TensorSource {
 public:
  virtual const fs::path& folder() const = 0;
  virtual const CheckpointState& state() const = 0;
  virtual int ranks() const = 0;  // the number of ranks that wrote it
  // A later read opens them again. The members of a sweep would otherwise use up the file descriptors.
  virtual void close_files() const = 0;
};

// Collective. Null if the checkpoint is damaged, which `damage` then describes.
std::unique_ptr<Checkpoint> verified_checkpoint(dist::Job& job, const fs::path& folder, std::string& damage);

enum class OnDamage {
  fail,
  fall_back,  // for the latest only: warn, and use the newest valid one
};

// Collective: the ranks share the work of verifying. Null if `from` is unset or `latest` and `output` holds
// no checkpoint at all. Throws InputError if the choice does not exist or is damaged, or if none is valid.
std::unique_ptr<Checkpoint> open_checkpoint(dist::Job& job, const fs::path& output,
                                            const CheckpointChoice& from, OnDamage on_damage);

}  // namespace upcast
