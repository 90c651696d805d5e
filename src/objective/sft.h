// Supervised fine-tuning: the mean cross-entropy of the supervised tokens.
#pragma once

#include <span>

#include "src/objective/objective.h"

namespace upcast {

// In evaluation it reports the share of the targets that the model ranks first, and the same for the targets
// that are stop tokens, if any is.
inline constexpr const char* kTokenAccuracy = "token_accuracy";
inline constexpr const char* kEndTokenAccuracy = "end_token_accuracy";

std::unique_ptr<Objective> make_sft(at::Device device, std::span<const int64_t> stop_tokens);

}  // namespace upcast
