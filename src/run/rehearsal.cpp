#include "src/run/rehearsal.h"

#include "dist/together.h"
#include "src/adapter/decomposition.h"
#include "src/peft/export.h"
#include "src/run/choose_score_head.h"
#include "src/run/plan_changes.h"
#include "src/run/publish.h"
#include "src/run/training_start.h"
#include "src/train/rate_factors.h"

namespace upcast {
namespace {

BuiltModel declare_for(const Config& config, const OpenedBase& base, AdapterConfig adapter,
                       Vocabulary vocabulary, Reference reference = Reference::none) {
  // A T5 that does not scale its head's input has a head of its own, which only its weights would show.
  if (!base.source.has_weights() && base.spec.encoder && base.spec.head_input_scale == 1)
    adapter.ensure_weight_tying = false;
  auto model = declare_model(base.source, config.model.storage, adapter, vocabulary, reference);
  return {std::move(vocabulary), std::move(model), reference};
}

Vocabulary vocabulary_from_data(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                                const OpenedBase& base, PreparedData data) {
  // A token may be renumbered onto an untrained row. Only the weights show which rows those are, so without
  // the weights, skip the check.
  if (!base.source.has_weights()) data.tokenizer.renumbered_ids.clear();
  return vocabulary_for(job, config, chosen, base, data);
}

// Without the tokenizer, each configured token is taken to need a row.
Vocabulary vocabulary_from_config(dist::Job& job, const Config& config, const ChosenAdapter& chosen,
                                  const OpenedBase& base) {
  Vocabulary vocabulary = vocabulary_for(job, config, chosen, base, {});
  if (chosen.checkpoint) return vocabulary;
  const size_t added = config.model.new_tokens.size() + config.model.special_tokens.size();
  for (size_t i = 0; i < added; ++i) vocabulary.fresh.push_back(vocabulary.rows++);
  return vocabulary;
}

void check_adapter(dist::Job& job, const Config& config, const ChosenAdapter& chosen, const Model& model) {
  require_parameters(model, chosen);
  if (!chosen.tensors) return;
  dist::on_rank_zero(job, "checking the adapter", [&] {
    const bool has_weights = model.layout().source().has_weights();
    if (has_weights) check_unused(model, model.adapter(), *chosen.tensors);
    for (const Parameter& parameter : model.adapter().parameters.all()) {
      // A grown table's new rows are initialised from the base's weights, so checking it needs those.
      if (has_weights || parameter.layout != FileLayout::growing)
        chosen.tensors->values(parameter, static_cast<uint64_t>(config.train.seed));
    }
    return "";
  });
}

void check_outputs(dist::Job& job, const Config& config, const OpenedBase& base, const BuiltModel& built) {
  const Trained trained{.config = config, .base = base, .built = built, .asker = Asker::training};
  dist::on_rank_zero(job, "checking the outputs", [&] {
    check_export(trained);
    if (config.merge.after_training) check_merge_settings(trained);
    return "";
  });
}

// Tokenising can take long, and most faults of a new adapter's settings do not depend on it.
void check_new_adapter(const Config& config, const OpenedBase& base) {
  AdapterConfig adapter = config.adapter;
  adapter.trainable_token_indices = {};  // they may be tokens that the tokenizer adds
  Vocabulary vocabulary{base.spec.vocabulary};
  if (config.objective.scores()) vocabulary.score = ScoreHead{{"any"}};
  const BuiltModel built = declare_for(config, base, adapter, vocabulary);
  check_decomposable(built.model->adapter(), built.model->layout(), /*is_new=*/true);
}

PreparedData find_data(dist::Job& job, const Config& config, const ChosenAdapter& start,
                       const OpenedBase& base, const DataRequest& request) {
  return PreparedData::deserialize(dist::on_rank_zero(job, "preparing the data", [&] {
    return find_or_build_data(with_known_labels(config, start, base), base.folders,
                              model_facts(config, start, base), request)
        .serialize();
  }));
}

// Checks that the run could resume. A rehearsal may lack the base's hash, the compute type or the data. It
// takes those from the checkpoint, so that they count as unchanged. Returns where the batch plan would start.
Position check_resume(dist::Job& job, const Config& config, const ChosenAdapter& start,
                      const RunFolder& folder, const OpenedBase& base, const PreparedData& data,
                      bool new_template) {
  const std::optional<TokenStore> train(data.train);
  // Version 1 checkpoints do not record the number of examples, and only the data can count batches in
  // tokens.
  if (!train && (start.progress.examples == 0 || config.train.global_batch_tokens)) return {};
  RunRecord now{.settings = result_settings(config),
                .fingerprints = start.record->fingerprints,
                .base = base.identity.sampled.empty() ? start.record->base : base.identity};
  if (config.precision.compute == ComputeChoice::automatic)
    now.settings["precision.compute"] = start.record->settings.at("precision.compute");
  if (data.train) {
    now.fingerprints["data.train"] = data.train->fingerprint();
    now.fingerprints["data.files"] = data.train_files;
  }
  const bool is_own = dist::rank_zero_finds(
      job, [&] { return is_own_checkpoint(config.output, start.checkpoint->folder()); });
  return resume_under(config, now, train ? &*train : nullptr, start,
                      is_own && folder.config_is_as_written ? folder.settings : Json(), new_template)
      .plan_start;
}

}  // namespace

Rehearsal rehearse_training(dist::Job& job, const ChosenAdapter& start, const RunFolder& folder,
                            const OpenedBase& base, const RehearsalOptions& options) {
  if (!start.checkpoint && !base.identity.sampled.empty()) require_trained_base(start, base);
  Rehearsal rehearsal{
      settle_training(start, folder, base.spec, options.compute.value_or(start.config.precision.compute))};
  const Config& config = rehearsal.config;
  const bool new_template = asks_for_new_template(start, config.set_at.contains("data.chat_template"));
  if (options.reads_data) {
    if (!start.exists()) check_new_adapter(config, base);
    DataRequest request{.kept = kept_text(start, new_template)};
    if (options.obeys_time_limit) request.time_limit = config.train.time_limit;
    rehearsal.data = find_data(job, config, start, base, request);
  }
  if (start.checkpoint)
    rehearsal.plan_start = check_resume(job, config, start, folder, base, rehearsal.data, new_template);
  const Vocabulary vocabulary = options.reads_data
                                    ? vocabulary_from_data(job, config, start, base, rehearsal.data)
                                    : vocabulary_from_config(job, config, start, base);
  rehearsal.built = declare_for(config, base, config.adapter, vocabulary,
                                choose_reference(config, start, vocabulary).value_or(Reference::none));
  check_adapter(job, config, start, *rehearsal.built.model);
  rate_factors(config.optimizer, rehearsal.built.model->adapter().parameters);
  if (!start.checkpoint && rehearsal.data.train) {
    Progress progress;
    progress.take_data(config, TokenStore(*rehearsal.data.train));
    progress.curve(config).check();
  }
  check_outputs(job, config, base, rehearsal.built);
  return rehearsal;
}

void rehearse_use(dist::Job& job, const ChosenAdapter& chosen, const OpenedBase& base,
                  const PreparedData& data, bool merges) {
  const Config& config = chosen.config;
  const BuiltModel built = declare_for(config, base, chosen.exists() ? config.adapter : no_adapter(),
                                       vocabulary_from_data(job, config, chosen, base, data));
  if (chosen.exists()) check_adapter(job, config, chosen, *built.model);
  if (!merges) return;
  dist::on_rank_zero(job, [&] {
    check_merge_settings({.config = config, .base = base, .built = built, .asker = chosen.asker});
    return "";
  });
}

}  // namespace upcast
