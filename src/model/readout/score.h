// The score head of a classifier or a reward model. The values are its outputs, [rows, labels]. It always
// trains, and computes in fp32.
#pragma once

#include "src/model/builder.h"
#include "src/model/readout/readout.h"
#include "src/model/tables/vocabulary.h"

namespace upcast {

// Adds the weight to the set. It starts as the base's own, if that has one of the same shape.
std::unique_ptr<Readout> make_score_readout(const Builder& builder, AdapterSet& set, const ScoreHead& head);
const Parameter& score_weight(const AdapterSet& set);
void add_score_edits(const ModelSpec& spec, const AdapterSet& set, ModelEdits& edits);

// id2label and label2id, as in config.json.
Json label_settings(const ScoreHead& head);
// transformers' names for outputs that nobody has named: LABEL_0, LABEL_1...
std::vector<std::string> unnamed_labels(int64_t count);
// That of a base which is a classifier already, with the labels and the pad token of its config.
std::optional<ScoreHead> stored_score_head(const BaseSource& source);

// For a model of the files alone. It has their score head if they lack a language-model head.
Vocabulary stored_vocabulary(const ModelSpec& spec, const BaseSource& source);

// As checkpoints and adapters record it.
Json score_json(const ScoreHead& head);
ScoreHead score_from_json(const Json& json);

}  // namespace upcast
