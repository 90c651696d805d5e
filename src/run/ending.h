// What a launch leaves for the user to read: summary.json, report.html and its last lines. For rank 0.
#pragma once

#include "src/run/run_folder.h"
#include "src/support/error.h"
#include "src/train/trainer.h"

namespace upcast {

// Whether the folder's summary.json describes exactly this `progress`, so that its figures still hold.
bool summary_is_of(const RunFolder& folder, const Config& config, const Progress& progress);

// `outputs_written` is false while the adapter or the merged model is still to be written. Until then, the
// summary does not call the run finished.
void write_summary(const Config& config, const Outcome& outcome, bool outputs_written);

// Does nothing unless `output` holds a run that can be written to.
void write_report(const fs::path& output);

// Records the error that ends a launch, unless it is a request to stop, and writes the report. Never throws.
void report_early_end(const fs::path& output, const std::exception& error);

// Names each output that no longer holds the run's result.
void print_stale_outputs(const fs::path& output);

// How the run ended, and the verdict that its report has.
void print_ending(const Config& config, const Outcome& outcome);

// Replaces print_ending() for a run that diverged. Any rank may call it.
NumericalError diverged_error(const Progress& progress);

}  // namespace upcast
