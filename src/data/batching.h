// What the config makes of a store: the size of a batch, the mixture of the sources, and how often a run goes
// through each.
#pragma once

#include <string>

#include "src/config/config.h"
#include "src/data/batch_plan.h"
#include "src/data/token_store.h"

namespace upcast {

BatchSize batch_size(const Config& config);
// The key that sets it.
std::string_view batch_key(const Config& config);
// The examples in a whole batch: for one in tokens, of the mean length.
int64_t usual_examples(const Config& config, const TokenStore& train);
Order example_order(const Config& config);

std::vector<int64_t> source_sizes(const TokenStore& store);
// For sources of those sizes. Empty unless data.train has weights.
std::vector<SourceShare> mixture_of(const Config& config, std::span<const int64_t> sizes);
// How often one epoch goes through each source of the training data.
std::vector<double> repeats_per_epoch(const Config& config, const TokenStore& train);

// Throws InputError if train.global_batch_tokens cannot serve this training data.
void check_batch_tokens(const Config& config, const TokenStore& train);
// A sentence on the examples that are longer than train.global_batch_tokens, if there are any.
std::optional<std::string> oversize_remark(const Config& config, const TokenStore& train);

// Lines on the whole run: its updates and epochs, and a table of the sources if there are several. The
// config holds from `start` on.
std::vector<std::string> describe_batches(const Config& config, const TokenStore& train,
                                          const Position& start);

}  // namespace upcast
