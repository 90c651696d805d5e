// The steps from a chosen adapter to a model that can run. Each command composes those that it needs. Those
// that take a job or a platform are collective, and none loads a frozen weight.
#pragma once

#include "src/config/settings.h"
#include "src/engine/platform.h"
#include "src/model/model.h"
#include "src/run/choose_adapter.h"

namespace upcast {

struct OpenedBase {
  ModelFolders folders;
  BaseSource source;
  ModelSpec spec;
  BaseIdentity identity;  // only from open_base
  std::string snapshot;   // RunRecord::snapshot
};

// Called with preview_base() before weights are downloaded, to refuse what can be refused without them. The
// command goes through the same steps afterwards, so this one's messages are not shown.
using BeforeDownload = std::function<void(const OpenedBase& preview)>;

// Each of these takes the model at the commit that the run recorded, or else the run's saved base.

// As its config.json shows it, without weights. Throws InputError if that is a model that Upcast cannot read.
OpenedBase preview_base(dist::Job& job, const ChosenAdapter& chosen, ModelFiles files);
// With its weights, which rank 0 downloads if need be.
OpenedBase fetch_base(dist::Job& job, const ChosenAdapter& chosen, const BeforeDownload& before_download);
// The same, and hashes them.
OpenedBase open_base(dist::Job& job, const ChosenAdapter& chosen, const BeforeDownload& before_download);

// Whether model.path is a local folder without weights in any format.
bool lacks_weights(const Config& config);

// Throws InputError if the adapter was trained on another model, unless checkpoint.allow_changes has
// model.path. The same model in another precision is accepted.
void require_trained_base(const ChosenAdapter& chosen, const OpenedBase& base);

// Whether the command asks for another chat template than the run's. `counts` is the test for a setting that
// names another file: one that the run was started with stands for the template that the run has kept.
bool asks_for_new_template(const ChosenAdapter& chosen, bool counts);

// What the run has kept, if there is a run, with data.chat_template in place of its template if
// `new_template`.
KeptText kept_text(const ChosenAdapter& chosen, bool new_template);

// Throws InputError if model.tokenizer names another vocabulary than the run's.
void require_trained_tokenizer(dist::Job& job, const ChosenAdapter& chosen);

// Not collective.
ModelFacts model_facts(const Config& config, const ChosenAdapter& chosen, const OpenedBase& base);

// With the run's tokenizer, template and date, if it has any.
PreparedData read_data(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                       const OpenedBase& base, DataParts parts, bool new_template);

struct BuiltModel {
  Vocabulary vocabulary;
  std::unique_ptr<Model> model;
};

// The checkpoint's, or else what the data and the starting adapter call for.
Vocabulary vocabulary_for(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                          const OpenedBase& base, const PreparedData& data);

// Not collective. A model with one adapter set, whose parameters are not allocated. Throws InputError if a
// name in a new adapter's settings fits nothing, or if PEFT could not load the result.
std::unique_ptr<Model> declare_model(const BaseSource& source, Storage storage, const AdapterConfig& adapter,
                                     const Vocabulary& vocabulary);

// Not collective. Throws InputError if the adapter would have no parameter.
void require_parameters(const Model& model);

// With its parameters on the device: the chosen ones, or fresh ones if `fresh_adapter`, or none. On a GPU it
// also checks the attention kernels that this model will use.
BuiltModel build_model(const Platform& platform, const Config& config, const ChosenAdapter& chosen,
                       const OpenedBase& base, const PreparedData& data, bool fresh_adapter);

// Throws NumericalError if the chosen folder holds a NaN or an infinity. Training and evaluation ask only
// after a pass over their data, because the report of a pass that meets the value says more.
void require_finite_start(const ChosenAdapter& chosen);

}  // namespace upcast
