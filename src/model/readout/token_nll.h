// The language-model head and the softmax. The values are [rows, 1]: the negative log-probability of each
// target token. Logits exist for a chunk of rows and a slice of the vocabulary at a time, never whole.
#pragma once

#include "src/model/readout/readout.h"
#include "src/model/tables/token_tables.h"

namespace upcast {

// `tables` must outlive it. With `softcap`, a logit z becomes softcap * tanh(z / softcap).
std::unique_ptr<Readout> make_token_nll(const TokenTables& tables, float softcap);

}  // namespace upcast
