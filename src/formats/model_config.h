// config.json can state one value under several keys, and its readers do not all take the same one.
#pragma once

#include "src/support/json.h"

namespace upcast {

// `config` with the spellings of each value made to agree, so that transformers, vLLM, llama.cpp and Upcast
// read one model from it. Where two disagree, the one that transformers takes wins. A value that is stated
// only where transformers would overlook it is written where transformers looks. Nothing is refused here.
Json settled_config(Json config);

// `config` without the values that were overlooked when checkpoints had version 1, so that such a run keeps
// its model.
Json config_as_first_read(Json config);

}  // namespace upcast
