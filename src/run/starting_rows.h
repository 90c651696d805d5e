// Which stored rows of the token tables must train after all, and what the rows that train start from.
#pragma once

#include "dist/job.h"
#include "src/data/prepare.h"
#include "src/model/spec.h"
#include "src/model/tables/vocabulary.h"
#include "src/peft/peft_tensors.h"

namespace upcast {

// Collective. `vocabulary` comes with the rows of new tokens. It gains those of tokens with `like`, those
// that model.untrained_rows repairs, and the starts of any that do not start near the mean.
void choose_starting_rows(dist::Job& job, const Config& config, const BaseSource& source,
                          const PreparedData& data, const StartingTensors* start, Vocabulary& vocabulary);

// `values` of a parameter, from a starting adapter. If that is a whole table, it also holds rows that the
// adapter never had a token for, and those get their starts.
at::Tensor with_own_starts(const Vocabulary& vocabulary, const ModelSpec& spec, const Parameter& parameter,
                           const at::Tensor& values);

// The first few, for a message.
std::string list_ids(const std::vector<int64_t>& ids);

}  // namespace upcast
