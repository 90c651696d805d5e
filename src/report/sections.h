// The parts of report.html, as markup. Each is empty if the run has nothing to show there.
#pragma once

#include <string>

#include "src/report/reported_run.h"

namespace upcast {

// The model, what was done to it, the verdict, and the few figures behind that.
std::string opening_section(const ReportedRun& run, bool is_merged, size_t warnings);

// Training and evaluation loss on one chart, with the start, the best step and the resumes.
std::string loss_section(const ReportedRun& run);

// For each prompt, its expected answer beside the model's at each step.
std::string samples_section(const ReportedRun& run);

// Each source's share and losses.
std::string sources_section(const ReportedRun& run);

// A chart for each other figure that the run has.
std::string other_curves(const ReportedRun& run);

// The members of `object` that are single values.
std::string figure_list(const Json& object);
// The objects in the list `rows`, the first of which gives the columns.
std::string object_table(const Json& rows);
// `report` is the merge_report.json of `folder`.
std::string merge_details(const std::string& folder, const Json& report);

}  // namespace upcast
