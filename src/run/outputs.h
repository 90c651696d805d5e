// The adapters and merged models that a run has written. Each says what it holds and lists its files, so
// Upcast can tell whether it is up to date, and whether anyone has changed it. Nothing here is collective.
#pragma once

#include <optional>

#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/lease.h"
#include "src/run/run_folder.h"

namespace upcast {

inline constexpr const char* kOutputMarker = ".upcast";

enum class OutputKind { adapter, merge };

// What an output was made from. It is published with the output, so it holds no path. An empty text is
// unknown.
struct Origin {
  std::optional<int64_t> step;  // none for an adapter that was trained elsewhere
  std::string values;           // hash_parameters(), which tells apart the same step of two branches
  std::string recipe;           // a hash of the base, the tokenizer and the settings that decide the files
  std::string date;             // PreparedData::date

  bool same_training(const Origin& other) const;
};

struct Output {
  fs::path folder;
  OutputKind kind;
  Origin origin;
  std::optional<Fingerprints> files;  // as they were written, if that is known

  // Whether it holds those files and no others.
  bool is_untouched() const;
  // Whether it still holds what it says: no file but the card is missing or has changed.
  bool is_whole() const;
};

// Nothing unless Upcast wrote the folder.
std::optional<Output> read_output(const fs::path& folder);

// Those in the run's folder, and those that it wrote elsewhere and that are still there.
std::vector<Output> outputs_of(const fs::path& run);

// What eval, merge and export take by default, as far as that can be told without verifying anything.
std::optional<Origin> result_of(const fs::path& run);
// The run's adapter, where that stands in for checkpoints that were deleted.
std::optional<Output> adapter_in_place_of_checkpoints(const fs::path& run, const RunFolder& folder,
                                                      bool wants_best);

// Whether it is of another step or branch than the result, and was not kept under its own step's name.
bool is_stale(const Output& output, const std::optional<Origin>& result);
// "the merge of step 8, which is stale: the run's result is step 10"
std::string describe(const Output& output, const std::optional<Origin>& result);

enum class Asker {
  training,  // which writes its result, unless that is there in any form
  command,   // with the run's result as it was when the command began
  user,      // a command that names another step or adapter
};

struct OutputRequest {
  fs::path run;
  fs::path folder;
  OutputKind kind;
  Asker asker;
  bool overwrite = false;
};

// Throws InputError if the folder holds what may not be replaced, whatever the origin.
void check_destination(const OutputRequest& request);

// Holds the folder against other commands, from the decision until the commit.
class OutputWriter {
 public:
  // `waiting` is as for WriteLease. Throws InputError if what is there may not be replaced.
  OutputWriter(OutputRequest request, Origin origin, const std::function<void()>& waiting = {});

  // False if the folder is to stay as it is, which has then been said.
  bool is_needed() const { return is_needed_; }
  // An empty folder to write in. Another call discards it.
  const fs::path& draft();
  // An earlier merge that nobody has changed is deleted. Anything else is kept beside it, under its step's
  // name.
  void commit();

 private:
  bool decide() const;

  OutputRequest request_;
  Origin origin_;
  WriteLease lease_;
  bool is_needed_;
  std::optional<DraftFolder> draft_;
};

}  // namespace upcast
