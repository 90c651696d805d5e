#include "src/train/run.h"

#include <fmt/ranges.h>

#include <set>

#include "src/base/save_base.h"
#include "src/config/settings.h"
#include "src/formats/model_folder.h"
#include "src/model/adapter_defaults.h"
#include "src/model/families.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/choose_vocabulary.h"
#include "src/train/memory_plan.h"

namespace upcast {

Run::Run(const Platform& platform, Config config, Purpose purpose)
    : platform_(platform), config_(std::move(config)) {
  choose_adapter(purpose);
  require_key(config_, "model.path");
  const ModelFolders folders = open_base();
  if (checkpoint_ && checkpoint_->state().trainer.value("as_first_read", true)) source_->keep_first_reading();
  spec_ = read_model_spec(source_->config());
  if (purpose == Purpose::train && !checkpoint_ && !start_) default_adapter_for(spec_, config_);
  vocabulary_.rows = rows_at_start(spec_, config_.adapter, start_ ? &*start_ : nullptr);
  if (checkpoint_) vocabulary_.rows = checkpoint_->state().trainer.at("vocabulary_rows");
  read_data(folders, purpose);
  check_fingerprints(purpose);
  choose_vocabulary(purpose);

  if (purpose != Purpose::export_adapter) platform.check_attention(spec_);

  const bool has_adapter = purpose == Purpose::train || checkpoint_ || start_;
  model_ = std::make_unique<Model>(*source_, config_.model.storage,
                                   has_adapter ? config_.adapter : no_adapter(), vocabulary_);
  if (has_adapter && model_->parameters().size() == 0) {
    throw InputError(
        "the adapter's settings leave nothing to train: check adapter.target_modules, exclude_modules and "
        "layers_to_transform");
  }
  if (start_) not_finite_at_start_ = start_->not_finite();
  if (purpose == Purpose::merge || purpose == Purpose::export_adapter) require_finite_start();
  fill_parameters();
}

void Run::require_finite_start() const {
  if (!not_finite_at_start_) return;
  throw NumericalError(
      "the adapter in {} holds a NaN or an infinity in {}. The run that saved it had diverged: point "
      "adapter.init_from at an earlier one",
      config_.adapter.init_from->string(), *not_finite_at_start_);
}

void Run::choose_adapter(Purpose purpose) {
  const bool training = purpose == Purpose::train;
  checkpoint_ = open_checkpoint(platform_.job, config_.output, config_.checkpoint.from,
                                training ? OnDamage::fall_back : OnDamage::fail);
  const std::optional<fs::path> init_from = config_.adapter.init_from;

  // A run resumes without the adapter that it started from, if that has gone.
  if (checkpoint_ && (!training || (init_from && !fs::exists(*init_from)))) {
    adopt_trained_settings(config_, checkpoint_->state().settings, checkpoint_->folder().string());
  } else if (init_from) {
    const PeftConfig peft = adopt_init_from(config_);
    if (!checkpoint_) start_.emplace(*init_from, peft);
    fingerprints_["adapter.init_from"] = hash_file(*init_from / "adapter_model.safetensors");
  }

  if (checkpoint_ && !config_.set_at.contains("adapter.ensure_weight_tying"))
    config_.adapter.ensure_weight_tying = checkpoint_->state().settings.value("adapter.ensure_weight_tying", false);
  if (training) {
    if (checkpoint_) check_same_run(*checkpoint_, config_, {});
  } else if (checkpoint_) {
    info("Using the checkpoint of step {} in {}", checkpoint_->state().step, checkpoint_->folder().string());
  } else if (start_) {
    info("{} holds no checkpoint: using the adapter in {}", config_.output.string(), init_from->string());
  } else if (purpose == Purpose::eval) {
    info("{} holds no checkpoint, and adapter.init_from is not set: scoring the base model",
         config_.output.string());
  } else {
    throw InputError("there is no adapter to {}: {} holds no checkpoint, and adapter.init_from is not set",
                     purpose == Purpose::merge ? "merge" : "export", config_.output.string());
  }
}

ModelFolders Run::open_base() {
  const ModelFolders folders =
      ModelFolders::deserialize(from_rank_zero(platform_.job, "fetching the model", [&] {
        try {
          return resolve_model(config_).serialize();
        } catch (const InputError& error) {
          if (!has_saved_base(saved_base())) throw;
          info("Using the copy of the base in {}, because {}", saved_base().string(), error.what());
          const fs::path tokenizer = tokenizer_location(config_);
          return ModelFolders{saved_base(), fs::exists(tokenizer) ? tokenizer : saved_base()}.serialize();
        }
      }));
  source_ = folders.model == saved_base() ? BaseSource::from_saved(folders.model)
                                          : BaseSource::from_folder(folders.model);
  return folders;
}

void Run::read_data(const ModelFolders& folders, Purpose purpose) {
  const bool has_eval = !config_.data.eval.files.empty() || config_.data.eval.fraction;
  if (purpose == Purpose::eval && !has_eval) {
    throw InputError("`upcast eval` needs data.eval: a file, or a fraction of data.train to hold out");
  }
  DataParts parts =
      has_eval && purpose != Purpose::export_adapter ? DataParts::kEvalOnly : DataParts::kTokenizerOnly;
  if (purpose == Purpose::train) parts = DataParts::kTrainAndEval;
  data_ = PreparedData::deserialize(from_rank_zero(platform_.job, "preparing the data", [&] {
    ModelFacts facts = read_model_facts(folders.model);
    facts.embedding_rows = vocabulary_.rows;
    try {
      return prepare_data(config_, folders, facts, parts).serialize();
    } catch (const InputError& error) {
      if (purpose != Purpose::merge || !has_eval) throw;
      throw InputError(
          "{}\nA merge reads data.eval only to report losses. To go without, add data.eval= "
          "train.eval_every= train.early_stopping=",
          error.what());
    }
  }));
}

void Run::check_fingerprints(Purpose purpose) {
  dist::Job& job = platform_.job;
  const dist::Job::LongWork patience(job, "checking the model's files");
  const std::optional<std::string> mine =
      job.local_rank() == 0 ? std::optional(source_->fingerprint()) : std::nullopt;
  require_agreement(job, "model", mine);
  fingerprints_["model.path"] = job.broadcast(mine.value_or(""));
  if (data_.train) fingerprints_["data.train"] = data_.train->fingerprint;
  if (!checkpoint_) return;

  if (purpose == Purpose::train) return check_same_run(*checkpoint_, config_, fingerprints_);
  const Fingerprints& saved = checkpoint_->state().fingerprints;
  if (saved.at("model.path") != fingerprints_["model.path"] &&
      !change_allowed(config_.checkpoint.allow_changes, "model.path")) {
    throw InputError(
        "model.path: the contents of {} are not those that {} was trained on. Use that model, or set "
        "checkpoint.allow_changes=[model.path]",
        config_.model.path, checkpoint_->folder().string());
  }
}

void Run::choose_vocabulary(Purpose) {
  if (checkpoint_) {
    checkpoint_->state().trainer.at("fresh_rows").get_to(vocabulary_.fresh);
    return require_rows(data_, vocabulary_.rows);
  }

  vocabulary_ = upcast::choose_vocabulary(platform_.job, config_, *source_, spec_, data_, start_ ? &*start_ : nullptr);
}

void Run::fill_parameters() {
  dist::Job& job = platform_.job;
  const dist::Job::LongWork patience(job, "loading the adapter");
  Parameters& parameters = model_->parameters();
  if (start_) model_->check_unused(*start_);
  parameters.allocate(platform_.device(), trainable_dtype(*model_),
                      kernels::activation_dtype(platform_.compute), job.size());

  // Ranks take the parameters in turn and sum them, so the replicas start identical on any mix of hardware.
  const auto seed = static_cast<uint64_t>(config_.train.seed);
  for (size_t i = job.rank(); i < parameters.all().size(); i += job.size()) {
    const Parameter& parameter = parameters.all()[i];
    const at::Tensor values = checkpoint_ ? checkpoint_->read(std::string(kAdapterGroup) + parameter.name)
                              : start_    ? start_->values(parameter, seed)
                                          : starting_values(parameter, seed);
    if (values.sizes() != parameter.shape) {
      throw InputError("{} has the shape [{}] in the checkpoint, and [{}] under these settings",
                       parameter.name, fmt::join(values.sizes(), ", "), fmt::join(parameter.shape, ", "));
    }
    parameter.gradient.copy_(values);
  }
  job.barrier();
  if (parameters.size() > 0) platform_.world->all_reduce(parameters.gradients())->wait();
  parameters.values().copy_(parameters.gradients());
  parameters.gradients().zero_();
  parameters.refresh_working();
  start_.reset();
}

std::unique_ptr<Model> plain_model(const Platform& platform, const BaseSource& source, Storage storage,
                                   int64_t vocabulary_rows) {
  auto model = std::make_unique<Model>(source, storage, no_adapter(), Vocabulary{vocabulary_rows});
  model->parameters().allocate(platform.device(), at::kFloat, at::kFloat, 1);
  return model;
}

void export_adapter(dist::Job& job, const Run& run, std::optional<int64_t> step,
                    std::optional<double> eval_loss) {
  const Config& config = run.config();
  const fs::path folder = config.output / "adapter";
  from_rank_zero(job, "writing the adapter", [&] {
    PeftExport contents = run.model().peft_export();
    contents.base_model = config.model.path;
    if (!fs::path(config.model.path).is_absolute()) contents.revision = config.model.revision;
    contents.storage = config.model.storage;
    if (step) contents.card["steps"] = *step;
    if (eval_loss) contents.card["eval_loss"] = *eval_loss;
    // Where the data lay says nothing to a reader, and is not for publishing.
    const Json settings =
        run.checkpoint() && !run.data().train ? run.checkpoint()->state().settings : result_settings(config);
    for (const auto& [key, value] : settings.items()) {
      const bool is_location = key == "data.train" || key == "data.eval" || key == "data.chat_template" ||
                               key == "adapter.init_from" || key == "model.tokenizer";
      if (!is_location && !value.empty() && (step || key.starts_with("adapter."))) contents.card[key] = value;
    }
    StagedFolder staged(folder, ".upcast");
    write_file(staged.path() / ".upcast", "");
    if (!run.data().tokenizer.folder.empty()) copy_tokenizer(run.data().tokenizer.folder, staged.path());
    write_peft_files(staged.path(), contents);
    staged.commit();
    return "";
  });
  info("Wrote the adapter to {}", folder.string());
}

}  // namespace upcast
