#include "src/run/set_up.h"

#include <algorithm>
#include <regex>

#include "dist/together.h"
#include "src/engine/memory_plan.h"
#include "src/formats/model_folder.h"
#include "src/model/families/contradictions.h"
#include "src/model/families/registry.h"
#include "src/model/readout/score.h"
#include "src/objective/objectives.h"
#include "src/peft/export.h"
#include "src/run/choose_score_head.h"
#include "src/run/choose_vocabulary.h"
#include "src/run/decomposed_start.h"
#include "src/run/saved_base_rule.h"
#include "src/run/starting_rows.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/parameter_values.h"

namespace upcast {
namespace {

bool is_hub_id(const std::string& path) {
  return !fs::path(path).is_absolute();
}

// A branch on the Hub moves, and a run stays with the commit that it started on.
Config model_to_fetch(const ChosenAdapter& chosen) {
  Config config = chosen.config;
  if (!chosen.record) return config;
  const RunRecord& record = *chosen.record;
  if (record.text.tokenizer) {
    config.model.tokenizer.clear();
    config.adapter.init_from.reset();
  }
  if (!stays_on_its_commit(chosen) || record.snapshot.empty()) return config;
  const fs::path snapshot = record.snapshot;
  const bool has_weights =
      fs::exists(snapshot / "model.safetensors") || fs::exists(snapshot / "model.safetensors.index.json");
  if (snapshot.is_absolute() && has_weights) {
    config.model.path = record.snapshot;
  } else {
    config.model.revision = snapshot.filename().string();
  }
  return config;
}

BaseIdentity identify(dist::Job& job, const BaseSource& source, const ModelSpec& spec) {
  const dist::Job::LongWork patience(job, "hashing the model's files");
  const std::optional<std::string> mine =
      job.local_rank() == 0 ? std::optional(source.fingerprint()) : std::nullopt;
  dist::require_agreement(job, "model", mine);
  std::string sampled = job.broadcast(mine.value_or(""));
  if (source.saved()) return identify_base(job, BaseLayout(source, Storage::automatic), std::move(sampled));
  const Model plain(source, Storage::automatic, no_adapter(), stored_vocabulary(spec, source));
  BaseIdentity identity = identify_base(job, plain.layout(), std::move(sampled));
  identity.settings = plain.facts().hashes();
  // A quantised merge can be within rounding error of its base, yet it is another model. So the identity
  // includes the hash of the adapter that was merged in.
  identity.settings["merged"] = dist::on_rank_zero(job, [&]() -> std::string {
    const std::optional<Output> merge = read_output(source.folder());
    return merge ? "with " + merge->origin.values : "";
  });
  return identity;
}

// As Jinja reads a template: without a byte-order mark or a final newline, and with one kind of line ending.
std::string template_text(std::string text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  if (text.starts_with(kMark)) text.erase(0, kMark.size());
  text = std::regex_replace(text, std::regex("\r\n?"), "\n");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// `config` is model_to_fetch(), which names a folder if the snapshot that the run recorded is still there.
ModelFolders find_model(const ChosenAdapter& chosen, Config config, ModelFiles files) {
  const bool has_snapshot = config.model.path != chosen.config.model.path;
  if (!has_snapshot && uses_saved_base(chosen)) {
    const std::string saved = saved_base_folder(config.output);
    if (config.model.tokenizer == config.model.path) config.model.tokenizer = saved;
    config.model.path = saved;
  }
  return resolve_model(config, files);
}

ModelFolders find_on_rank_zero(dist::Job& job, const ChosenAdapter& chosen, const Config& config,
                               ModelFiles files) {
  require_key(config, "model.path");
  return ModelFolders::deserialize(dist::on_rank_zero(
      job, "fetching the model", [&] { return find_model(chosen, config, files).serialize(); }));
}

OpenedBase base_from(const ChosenAdapter& chosen, const ModelFolders& folders, BaseSource source) {
  if (chosen.record && chosen.record->first_reading) source.keep_first_reading();
  source = with_settled_config(std::move(source));
  const ModelSpec spec = read_model_spec(source.config());
  refuse_contradictions(spec, source);
  OpenedBase base{folders, std::move(source), spec};
  require_suitable_head(chosen.config, chosen, base);
  return base;
}

OpenedBase preview_of(const ChosenAdapter& chosen, const ModelFolders& folders) {
  return base_from(chosen, folders, BaseSource::from_config(folders.model));
}

// A file appears in the Hub's cache only once it is whole.
bool is_downloaded(const fs::path& snapshot) {
  try {
    return !ModelFolder(snapshot).tensors().empty();
  } catch (const InputError&) {
    return false;
  }
}

// Suppresses rank 0's log messages while it lives. The other ranks never log.
class Silence {
 public:
  explicit Silence(const dist::Job& job) : rank_(job.rank()) { set_log_rank(1); }
  ~Silence() { set_log_rank(rank_); }
  Silence(const Silence&) = delete;
  Silence& operator=(const Silence&) = delete;

 private:
  int rank_;
};

}  // namespace

OpenedBase preview_base(dist::Job& job, const ChosenAdapter& chosen, ModelFiles files) {
  return preview_of(chosen, find_on_rank_zero(job, chosen, model_to_fetch(chosen), files));
}

OpenedBase fetch_base(dist::Job& job, const ChosenAdapter& chosen, const BeforeDownload& before_download,
                      KnownBases& known) {
  Config config = model_to_fetch(chosen);
  ModelFolders folders = find_on_rank_zero(job, chosen, config, ModelFiles::kNoWeights);
  const auto is_saved = [&] { return folders.model == saved_base_folder(config.output); };
  if (is_hub_id(config.model.path) && !is_saved() &&
      !dist::rank_zero_finds(job, [&] { return is_downloaded(folders.model); })) {
    {
      const Silence silence(job);
      before_download(preview_of(chosen, folders));
    }
    config.model.revision = folders.model.filename().string();  // the branch may have moved meanwhile
    folders = find_on_rank_zero(job, chosen, config, ModelFiles::kAll);
  }
  if (!known.sources.contains(folders.model)) {
    known.sources.emplace(folders.model, is_saved() ? BaseSource::from_saved(folders.model)
                                                    : BaseSource::from_folder(folders.model));
  }
  OpenedBase base = base_from(chosen, folders, known.sources.at(folders.model));
  base.starts = known.starts;
  if (is_hub_id(chosen.config.model.path) && !is_saved()) base.snapshot = folders.model.string();
  return base;
}

OpenedBase open_base(dist::Job& job, const ChosenAdapter& chosen, const BeforeDownload& before_download,
                     KnownBases& known) {
  OpenedBase base = fetch_base(job, chosen, before_download, known);
  const std::pair key(base.folders.model, base.source.as_first_read());
  if (!known.identities.contains(key)) known.identities[key] = identify(job, base.source, base.spec);
  base.identity = known.identities[key];
  // The saved copy yields only part of the original model's identity, so keep the one that the run recorded.
  if (base.source.saved() && chosen.base && compare_bases(*chosen.base, base.identity) == Likeness::same) {
    base.identity = *chosen.base;
    if (chosen.record) base.snapshot = chosen.record->snapshot;
  }
  return base;
}

bool lacks_weights(const Config& config) {
  std::error_code ignored;
  if (is_hub_id(config.model.path) || !fs::is_directory(config.model.path, ignored)) return false;
  return std::ranges::none_of(fs::directory_iterator(config.model.path, ignored), [](const auto& entry) {
    const fs::path ending = entry.path().extension();
    return ending == ".safetensors" || ending == ".bin" || ending == ".gguf" || ending == ".pth";
  });
}

void require_trained_base(const ChosenAdapter& chosen, const OpenedBase& base) {
  if (!chosen.base || compare_bases(*chosen.base, base.identity) != Likeness::other) return;
  const Config& config = chosen.config;
  if (change_allowed(config.checkpoint.allow_changes, "model.path")) {
    info("Allowed change: model.path: {} is not the model that {} was trained on", config.model.path,
         chosen.location);
    return;
  }
  std::vector<std::string> keys = config.checkpoint.allow_changes;
  keys.emplace_back("model.path");
  throw InputError(
      "model.path: the contents of {} are not those that {} was trained on, in this precision or another. "
      "Use that model, or go on with 'checkpoint.allow_changes=[{}]'",
      config.model.path, chosen.location, fmt::join(keys, ", "));
}

bool asks_for_new_template(const ChosenAdapter& chosen, bool counts) {
  const std::optional<fs::path>& file = chosen.config.data.chat_template;
  if (!file || !chosen.record || !chosen.record->text.tokenizer) return false;
  const bool same_place = chosen.record->settings.value("data.chat_template", Json()) == file->string();
  if (!fs::exists(*file)) return !same_place && chosen.config.on_command_line("data.chat_template");

  const KeptText& text = chosen.record->text;
  const auto read = [](const fs::path& path) { return template_text(read_file(path, int64_t{1} << 26)); };
  const auto kept = text.tokenizer->find("chat_template.jinja");
  const std::string own = text.new_template               ? read(*text.new_template)
                          : kept == text.tokenizer->end() ? ""
                                                          : template_text(kept->second);
  // Upcast prepends one line to a template that does not end answers with the end token. Ignore that line.
  const std::string given = read(*file);
  if (given == own || (own.starts_with("{#- Upcast") && given == own.substr(own.find('\n') + 1)))
    return false;
  if ((counts && !same_place) || change_allowed(chosen.config.checkpoint.allow_changes, "data.chat_template"))
    return true;
  info(
      "The run keeps the chat template that it was trained with, and not the one now in {}. "
      "'checkpoint.allow_changes=[data.chat_template]' takes that one",
      file->string());
  return false;
}

KeptText kept_text(const ChosenAdapter& chosen, bool new_template) {
  KeptText kept = chosen.record ? chosen.record->text : KeptText();
  if (new_template) kept.new_template = chosen.config.data.chat_template;
  return kept;
}

void require_trained_tokenizer(dist::Job& job, const ChosenAdapter& chosen) {
  const std::string& location = chosen.config.model.tokenizer;
  if (!chosen.record || !chosen.record->text.tokenizer || !chosen.config.set_at.contains("model.tokenizer") ||
      chosen.record->settings.value("model.tokenizer", Json()) == location) {
    return;
  }
  dist::on_rank_zero(job, "checking the tokenizer", [&] {
    const auto recorded = chosen.record->fingerprints.find("model.tokenizer");
    const bool is_gone =
        !is_hub_id(location) && !fs::exists(location) && !chosen.config.on_command_line("model.tokenizer");
    if (recorded == chosen.record->fingerprints.end() || is_gone) return "";
    const std::string named = tokenizer_fingerprint(location);
    const auto is_named = [&](const auto& file) { return hash_hex(file.second) == named; };
    if (named == recorded->second || std::ranges::any_of(*chosen.record->text.tokenizer, is_named)) return "";
    throw InputError(
        "model.tokenizer: {} is not the tokenizer that {} was trained with, and a run cannot change its "
        "tokenizer. It has kept its own: add model.tokenizer=",
        location, chosen.location);
  });
}

ModelFacts model_facts(const Config& config, const ChosenAdapter& chosen, const OpenedBase& base) {
  const ModelSpec& spec = base.spec;
  return {.encoder_decoder = spec.encoder.has_value(),
          .embedding_rows = chosen.checkpoint ? chosen.record->vocabulary.rows
                                              : rows_at_start(spec, config.adapter,
                                                              chosen.tensors ? &*chosen.tensors : nullptr),
          .context = model_context(spec, base.source.config()),
          .learned_positions = spec.position_rows > 0};
}

PreparedData read_data(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                       const OpenedBase& base, DataParts parts, bool new_template) {
  return PreparedData::deserialize(dist::on_rank_zero(job, "preparing the data", [&] {
    DataRequest request{parts, kept_text(chosen, new_template)};
    if (parts == DataParts::kTrainAndEval) request.time_limit = config.train.time_limit;
    return prepare_data(with_known_labels(config, chosen, base), base.folders,
                        model_facts(config, chosen, base), request)
        .serialize();
  }));
}

Vocabulary vocabulary_for(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                          const OpenedBase& base, const PreparedData& data) {
  if (chosen.checkpoint) {
    require_rows(data, chosen.record->vocabulary.rows);
    return chosen.record->vocabulary;
  }
  return choose_vocabulary(job, config, base.source, base.spec, data,
                           chosen.tensors ? &*chosen.tensors : nullptr,
                           choose_score_head(config, chosen, base, data));
}

std::unique_ptr<Model> declare_model(const BaseSource& source, Storage storage, const AdapterConfig& adapter,
                                     const Vocabulary& vocabulary, Reference reference) {
  auto model = std::make_unique<Model>(source, storage, with_reference({adapter, vocabulary}, reference));
  check_exportable(*model, model->adapter());
  // PEFT accepts a list in which only some names fit, and a saved adapter's list cannot be corrected here.
  const std::vector<std::string> unmatched = model->adapter().targets.unmatched();
  if (!unmatched.empty() && !adapter.init_from) throw InputError("{}", fmt::join(unmatched, "\n"));
  for (const std::string& message : unmatched) warn("{}", message);
  return model;
}

void require_parameters(const Model& model, const ChosenAdapter& chosen) {
  if (model.adapter().parameters.size() > 0)
    return check_decomposable(model.adapter(), model.layout(), /*is_new=*/!chosen.exists());
  throw InputError(
      "the adapter's settings leave nothing to train: "
      "check adapter.target_modules, exclude_modules and layers_to_transform");
}

BuiltModel build_model(const Platform& platform, const Config& config, const ChosenAdapter& chosen,
                       const OpenedBase& base, const PreparedData& data, bool fresh_adapter,
                       bool computes_loss) {
  dist::Job& job = platform.job;
  const StartingTensors* start = chosen.tensors ? &*chosen.tensors : nullptr;
  BuiltModel built{vocabulary_for(job, config, chosen, base, data)};
  if (!fresh_adapter) require_trained_head(config, chosen, base);
  if (computes_loss)
    built.reference = choose_reference(config, chosen, built.vocabulary).value_or(Reference::none);
  const bool has_adapter = fresh_adapter || chosen.exists();
  if (has_adapter && shifts_base(config.adapter)) built.shifts = std::make_shared<WeightShifts>();
  built.model = declare_model(base.source.with_shifts(built.shifts), config.model.storage,
                              has_adapter ? config.adapter : no_adapter(), built.vocabulary, built.reference);
  kernels::MixerKinds mixers = built.model->facts().mixer_kinds;
  mixers.earlier_keys = compares_pairs(config.objective) && built.model->facts().can_share_prompts;
  platform.check_mixers(mixers);
  if (has_adapter) require_parameters(*built.model, chosen);
  for (const LoraModule& lora : built.model->adapter().loras) {
    if (built.shifts) built.shifts->try_emplace(lora.weight.value().name);
  }
  if (start) {
    const dist::Job::LongWork patience(job, "checking the adapter");
    check_unused(*built.model, built.model->adapter(), *start);
  }
  return built;
}

void load_adapter(const Platform& platform, const Config& config, const ChosenAdapter& chosen,
                  const OpenedBase& base, const BuiltModel& built, int expert_size) {
  const dist::Job& job = platform.job;
  const StartingTensors* start = chosen.tensors ? &*chosen.tensors : nullptr;
  AdapterSet& set = built.model->adapter();
  Parameters& parameters = set.parameters;
  const dist::Share experts =
      dist::MeshShape(job.size(), 1, expert_size).share(dist::Axis::expert, job.rank());
  parameters.allocate(platform.device(), built.model->trainable_dtype(set),
                      kernels::activation_dtype(platform.compute),
                      parameter_placement(config, job.size(), experts));
  const auto freeze_reference = [&] { built.model->adapter(1).parameters.freeze(parameters); };
  if (chosen.checkpoint) {
    if (built.reference == Reference::start) {
      set_parameters(platform, parameters, *chosen.checkpoint, chosen.share, kReferenceGroup);
      freeze_reference();
    }
    set_parameters(platform, parameters, *chosen.checkpoint, chosen.share);
    load_shifts(platform, chosen, {}, built);
    return;
  }
  const auto seed = static_cast<uint64_t>(config.train.seed);
  NamedTensors decomposed;
  if (!start && is_decomposed(set.config)) {
    decomposed = start_decomposed(platform, config, *built.model, *base.starts);
  } else {
    set_parameters(platform, parameters, [&](const Parameter& parameter, size_t index) {
      if (!is_turn_of(job, index)) return at::Tensor();
      return start ? with_own_starts(built.vocabulary, base.spec, parameter, start->values(parameter, seed))
                   : starting_values(parameter, seed);
    });
  }
  load_shifts(platform, chosen, decomposed, built);
  if (built.reference == Reference::start) freeze_reference();
}

void require_reference(const Config& config, const ChosenAdapter& chosen, const BuiltModel& built) {
  if (!has_reference(config.objective) || built.reference != Reference::none) return;
  throw InputError(
      "objective.type={} compares with the adapter that the run started from, and {} does not hold that. "
      "Only "
      "the checkpoints of a DPO or KTO run do",
      choice_name(config.objective.type), chosen.location);
}

void require_finite_start(const ChosenAdapter& chosen) {
  if (!chosen.tensors || !chosen.tensors->not_finite()) return;
  throw NumericalError(
      "{} holds a NaN or an infinity in {}. "
      "The run that saved it had diverged: point adapter.init_from at an earlier one",
      chosen.location, *chosen.tensors->not_finite());
}

}  // namespace upcast
