// Whether two runs' figures measure the same thing.
#pragma once

#include "src/run/standing.h"

namespace upcast {

enum class Measure { evaluation_loss, accuracy, training_loss };
template <>
inline constexpr auto kWords<Measure> = std::array{"evaluation loss", "evaluation accuracy", "training loss"};

// What keeps the two runs' values of `measure` from being compared, such as "evaluation data" or
// "objective.beta". Nothing if they can be. Data and bases are compared by their fingerprints, and by the
// settings that name them where a run has none.
std::optional<std::string> obstacle(const Standing& first, const Standing& second, Measure measure);

// Whether obstacle() has a fingerprint of the run's data to go by.
bool records_data(const Standing& run, Measure measure);

}  // namespace upcast
