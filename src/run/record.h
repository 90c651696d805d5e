// What a run resolved at its start: settings, fingerprints, vocabulary and tokenizer. Every checkpoint holds
// it, and later commands read it instead of working it out again.
#pragma once

#include "src/base/identity.h"
#include "src/checkpoint/checkpoint_writer.h"
#include "src/data/prepare.h"
#include "src/model/tables/vocabulary.h"

namespace upcast {

struct RunRecord {
  Json settings;  // result_settings(), with precision.compute resolved
  Fingerprints fingerprints;
  BaseIdentity base;
  std::string snapshot;        // of a Hub model: its folder in the Hub's cache, whose name is the commit
  bool first_reading = false;  // the run began with checkpoint version 1; see BaseSource::as_first_read
  Vocabulary vocabulary;
  KeptText text;
};

// From a checkpoint of any format version. `progress` gets the JSON of Progress.
RunRecord read_record(const Checkpoint& checkpoint, Json& progress);

// The part of a checkpoint that is the same at every step of a launch.
CheckpointState record_state(const RunRecord& record);
std::vector<SavedTensor> record_tensors(const RunRecord& record);

}  // namespace upcast
