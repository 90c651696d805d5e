// Writing a run's adapter and its merged model.
#pragma once

#include "src/run/set_up.h"
#include "src/support/error.h"

namespace upcast {

// An adapter, with all that goes into an output beside its values.
struct Trained {
  const Config& config;
  const OpenedBase& base;
  const BuiltModel& built;
  Files tokenizer;
  const RunRecord* record;  // of its training; null for an adapter that was trained elsewhere
  Origin origin;            // its `recipe` is not set yet
  std::optional<double> eval_loss;
  Asker asker;
};

// Each throws InputError if the folder, or the settings, would be refused. Not collective, and cheap enough
// to ask before training.
void check_export(const Trained& trained);
void check_merge(const Trained& trained);
// The part of check_merge that needs neither weights nor the adapter's values.
void check_merge_settings(const Trained& trained);

// Collective. Writes the PEFT folder export.output, unless it holds this adapter already.
void export_adapter(const Platform& platform, const Trained& trained);

// A merge that would lose the adapter. Every rank throws it.
struct MergeRefused : InputError {
  using InputError::InputError;
};

// Collective. Writes the merged model to merge.output, unless that holds it already. With `eval`, it first
// compares the losses of the base, the base with the adapter, and the merged draft. Throws StoppedError once
// `stop_reason` returns a reason on any rank.
void merge_adapter(const Platform& platform, const Trained& trained, const std::optional<StoreRef>& eval,
                   const std::function<std::optional<std::string>()>& stop_reason);

}  // namespace upcast
