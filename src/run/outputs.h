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

// What an output was made from. It is published with the output, so it holds no path. An empty string means
// that the value is unknown.
struct Origin {
  std::optional<int64_t> step;  // none for an adapter that was trained elsewhere
  std::string values;           // hash_parameters(), which tells a step from its rerun after a rollback
  std::string recipe;           // a hash of the base, the tokenizer and the settings that decide the files
  std::string date;             // PreparedData::date

  bool same_training(const Origin& other) const;
};

struct Output {
  fs::path folder;
  OutputKind kind;
  Origin origin;
  std::optional<Fingerprints> files;  // each file's hash as it was written, if that is known

  // Whether it holds those files and no others.
  bool is_untouched() const;
  // Whether every listed file is present and unchanged. README.md and any added files are ignored.
  bool is_whole() const;
};

// Nothing unless Upcast wrote the folder.
std::optional<Output> read_output(const fs::path& folder);

// The outputs in the run's folder, and those that it wrote elsewhere and that are still there.
std::vector<Output> outputs_of(const fs::path& run);

// The run's result: the step that eval, merge and export use by default. No
// checkpoint's tensors are verified.
std::optional<Origin> result_of(const fs::path& run);
// The run's exported adapter, if it has to serve as the result because that step's checkpoint was deleted.
std::optional<Output> adapter_in_place_of_checkpoints(const fs::path& run, const RunFolder& folder,
                                                      bool wants_best);

// Whether `output` holds other weights than the run's result, unless its folder is named after its own step,
// as one that was set aside is.
bool is_stale(const Output& output, const std::optional<Origin>& result);
// "the merge of step 8, which is stale: the run's result is step 10"
std::string describe(const Output& output, const std::optional<Origin>& result);

enum class Asker {
  training,  // `train`, which writes its result unless that is there, under any settings
  command,   // `merge` or `export`, with the run's result as it was when the command began
  user,      // `merge` or `export`, with a step or adapter that the user named
};

struct OutputRequest {
  fs::path run;
  fs::path folder;
  OutputKind kind;
  Asker asker;
  bool overwrite = false;
};

// Throws InputError if the folder holds something that may not be replaced, whichever step is to be written.
void check_destination(const OutputRequest& request);

// Writes one output. It holds a lease on the folder from deciding whether to write until the commit.
class OutputWriter {
 public:
  // `waiting` is as for WriteLease. Throws InputError if what is there may not be replaced.
  OutputWriter(OutputRequest request, Origin origin, const std::function<void()>& waiting = {});

  // False if the folder is to stay as it is. The reason has then been logged.
  bool is_needed() const { return is_needed_; }
  // An empty folder to write in. Another call discards it.
  const fs::path& draft();
  // Moves the draft into place. The old output is deleted if it is an unmodified merge, or an adapter that
  // was already set aside. Any other is renamed after its step, and kept.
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
