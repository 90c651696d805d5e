// Decides which existing rows of the embedding and the head must train too, and how
// trained rows are initialised.
#pragma once

#include "dist/job.h"
#include "src/data/prepare.h"
#include "src/model/spec.h"
#include "src/model/tables/vocabulary.h"
#include "src/peft/peft_tensors.h"

namespace upcast {

// Collective. On entry, `vocabulary.fresh` has the rows of new tokens. This adds those of tokens with
// `like` and those that model.untrained_rows repairs, and sets the initial values of any that do not
// start near the mean.
void choose_starting_rows(dist::Job& job, const Config& config, const BaseSource& source,
                          const PreparedData& data, const StartingTensors* start, Vocabulary& vocabulary);

// Returns `values`, a parameter's values from a starting adapter. If the parameter is a whole table, the rows
// that have explicit initial values in `vocabulary` are overwritten with those.
at::Tensor with_own_starts(const Vocabulary& vocabulary, const ModelSpec& spec, const Parameter& parameter,
                           const at::Tensor& values);

// The first few ids, for a message.
std::string list_ids(const std::vector<int64_t>& ids);

}  // namespace upcast
