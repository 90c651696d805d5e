// The steps from a chosen adapter to a model that can run. Each command composes those that it needs. Those
// that take a job or a platform are collective, and none loads a frozen weight.
#pragma once

#include "src/config/settings.h"
#include "src/engine/platform.h"
#include "src/model/model.h"
#include "src/run/choose_adapter.h"
#include "src/run/choose_reference.h"

namespace upcast {

// This rank's share of the PiSSA and LoftQ starts that the job has computed, by all that decides them.
using KnownStarts = std::map<std::string, NamedTensors>;

struct OpenedBase {
  ModelFolders folders;
  BaseSource source;
  ModelSpec spec;
  BaseIdentity identity;                // only from open_base
  std::string snapshot;                 // RunRecord::snapshot
  std::shared_ptr<KnownStarts> starts;  // of KnownBases
};

// Called with the result of preview_base() before weights are downloaded, so that a bad config fails first.
// Its log messages are suppressed, because the command repeats the same steps afterwards.
using BeforeDownload = std::function<void(const OpenedBase& preview)>;

// The folders that a command has opened, so that the members of a sweep open and hash each only once.
struct KnownBases {
  std::map<fs::path, BaseSource> sources;
  std::map<std::pair<fs::path, bool>, BaseIdentity> identities;  // also by BaseSource::as_first_read()
  std::shared_ptr<KnownStarts> starts = std::make_shared<KnownStarts>();
};

// Each of these takes the model at the commit that the run recorded, or else the run's saved base.

// Opens the base from its config.json, without weights. Throws InputError if Upcast does
// not support the model.
OpenedBase preview_base(dist::Job& job, const ChosenAdapter& chosen, ModelFiles files);
// Opens the base with its weights, which rank 0 downloads if need be.
OpenedBase fetch_base(dist::Job& job, const ChosenAdapter& chosen, const BeforeDownload& before_download,
                      KnownBases& known);
// fetch_base(), which also hashes the weights to fill in `identity`.
OpenedBase open_base(dist::Job& job, const ChosenAdapter& chosen, const BeforeDownload& before_download,
                     KnownBases& known);

// Whether model.path is a local folder without weights in any format.
bool lacks_weights(const Config& config);

// Throws InputError if the adapter was trained on another model, unless checkpoint.allow_changes has
// model.path. The same model in another precision is accepted.
void require_trained_base(const ChosenAdapter& chosen, const OpenedBase& base);

// Whether the command asks for another chat template than the one in the run's record. If the file in
// data.chat_template has other contents, it does so when checkpoint.allow_changes names that key, or when the
// file has another path than the run's and `counts` is true, meaning that the user set the key explicitly.
bool asks_for_new_template(const ChosenAdapter& chosen, bool counts);

// The tokenizer and date in the run's record, if there is one. With `new_template`, data.chat_template
// replaces the recorded chat template.
KeptText kept_text(const ChosenAdapter& chosen, bool new_template);

// Throws InputError if model.tokenizer names another vocabulary than the run's.
void require_trained_tokenizer(dist::Job& job, const ChosenAdapter& chosen);

// Not collective.
ModelFacts model_facts(const Config& config, const ChosenAdapter& chosen, const OpenedBase& base);

// Prepares the data on rank 0, with the tokenizer, chat template and date in the run's record,
// if there is one.
PreparedData read_data(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                       const OpenedBase& base, DataParts parts, bool new_template);

struct BuiltModel {
  Vocabulary vocabulary;
  std::shared_ptr<Model> model;
  Reference reference = Reference::none;  // what the model's reference is
  std::shared_ptr<WeightShifts>
      shifts;  // of the model's source, if any. load_adapter() gives them their values
};

// The checkpoint's vocabulary, or else the one that the data and the starting adapter call for.
Vocabulary vocabulary_for(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                          const OpenedBase& base, const PreparedData& data);

// Not collective. A model with one adapter set and the reference, whose parameters are not allocated. Throws
// InputError if a name in a new adapter's settings fits nothing, or if PEFT could not load the result.
std::unique_ptr<Model> declare_model(const BaseSource& source, Storage storage, const AdapterConfig& adapter,
                                     const Vocabulary& vocabulary, Reference reference = Reference::none);

// Not collective. Throws InputError if the adapter would have no parameter, or cannot start as its settings
// say.
void require_parameters(const Model& model, const ChosenAdapter& chosen);

// Builds the model, without its parameters' buffers. It has the adapter of `chosen`, or else a new one if
// `fresh_adapter`, or else none. On a GPU it also checks the attention kernels that the model will use. It
// has the objective's reference only if `computes_loss`, and if that is known.
BuiltModel build_model(const Platform& platform, const Config& config, const ChosenAdapter& chosen,
                       const OpenedBase& base, const PreparedData& data, bool fresh_adapter,
                       bool computes_loss = false);

// Puts the parameters on the device, with the values of `chosen` or else newly initialised ones. The memory
// plan gives `expert_size`.
void load_adapter(const Platform& platform, const Config& config, const ChosenAdapter& chosen,
                  const OpenedBase& base, const BuiltModel& built, int expert_size);

// Throws InputError if the objective has a reference model, and `built` lacks it.
void require_reference(const Config& config, const ChosenAdapter& chosen, const BuiltModel& built);

// Throws NumericalError if the chosen adapter folder holds a NaN or an infinity. Training and evaluation call
// it only after running the model, because a batch that meets the value gives the more detailed NaN report.
void require_finite_start(const ChosenAdapter& chosen);

}  // namespace upcast
