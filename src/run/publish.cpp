#include "src/run/publish.h"

#include "dist/together.h"
#include "src/checkpoint/manifest.h"
#include "src/merge/plan.h"
#include "src/model/readout/score.h"
#include "src/objective/objectives.h"
#include "src/peft/export.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/evaluation.h"
#include "src/train/parameter_values.h"

namespace upcast {
namespace {

OutputRequest request_for(const Trained& trained, OutputKind kind) {
  const Config& config = trained.config;
  const bool is_merge = kind == OutputKind::merge;
  return {config.output, is_merge ? config.merge.output : config.export_adapter.output, kind, trained.asker,
          is_merge && config.merge.overwrite};
}

Origin origin_for(const Trained& trained, OutputKind kind) {
  const Config& config = trained.config;
  Hasher recipe;
  recipe.add(trained.base.identity.sampled)
      .add(trained.base.identity.weights)
      .add(hash_files(trained.tokenizer));
  recipe.add(choice_name(config.model.storage));
  if (const auto& head = trained.built.vocabulary.score) recipe.add(score_json(*head).dump());
  if (kind == OutputKind::merge) {
    recipe.add(choice_name(config.merge.dtype)).add(choice_name(config.merge.base));
    recipe.add(choice_name(config.merge.rounding));
  }
  Origin origin = trained.origin;
  origin.recipe = recipe.hex();
  return origin;
}

MergeOptions merge_options(const Trained& trained) {
  MergeOptions options{.settings = trained.config.merge,
                       .seed = static_cast<uint64_t>(trained.config.train.seed),
                       .step = trained.origin.step,
                       .tokenizer = trained.tokenizer};
  if (!trained.config.model.eos_token.empty()) options.chosen_tokens.insert("eos_token_id");
  if (!trained.config.model.pad_token.empty()) options.chosen_tokens.insert("pad_token_id");
  return options;
}

void check_mergeable(const Trained& trained) {
  const Config& config = trained.config;
  std::vector<fs::path> kept = {checkpoints_folder(config.output), config.export_adapter.output,
                                saved_base_folder(config.output), trained.base.source.folder()};
  if (config.adapter.init_from) kept.push_back(*config.adapter.init_from);
  for (const fs::path& folder : kept) {
    if (!is_within(folder, config.merge.output)) continue;
    throw InputError(
        "merge.output: {} would replace {}, which the merge reads or must keep. Choose another folder.",
        config.merge.output.string(), folder.string());
  }
  check_destination(request_for(trained, OutputKind::merge));
  trained.built.model->check_mergeable(trained.built.model->adapter());
}

// Scores a merge against the adapter that went into it.
class MergeJudge {
 public:
  MergeJudge(const Platform& platform, const Trained& trained, const StoreRef& eval,
             const MergeOptions& options, std::function<bool()> should_stop)
      : platform_(platform),
        trained_(trained),
        objective_(make_objective(trained.config.objective, trained.built.model->spec(), platform.device(),
                                  /*stop_tokens=*/{})),
        data_(evaluation_data(platform, trained.config, *objective_, eval)),
        options_(options),
        should_stop_(std::move(should_stop)) {
    // On one base: the set that trained, its reference, and an empty one. Where the run's reference is not
    // known, the base takes its place.
    const BuiltModel& built = trained.built;
    const bool lacks_reference = objective_->needs().reference && built.reference == Reference::none;
    std::vector<AdapterRequest> sets = with_reference({built.model->adapter().config, built.vocabulary},
                                                      lacks_reference ? Reference::base : built.reference);
    // A shifted base is no model by itself, so the original is scored apart.
    if (!built.shifts) sets.push_back(without_adapter());
    Model all(trained.base.source.with_shifts(built.shifts), trained.config.model.storage, sets);
    for (size_t set = 0; set < built.model->adapters().size(); ++set)
      all.adapter(set).parameters.share(built.model->adapter(set).parameters);
    if (!built.shifts) give_score_head(all.adapter(sets.size() - 1));
    const std::vector<Evaluation> scores = evaluations_of(all);
    losses_.adapted = scores[0].loss;
    losses_.base =
        built.shifts ? loss_alone(trained.base.source, trained.config.model.storage) : scores[1].loss;
  }

  MergeLosses score(const fs::path& merged) {
    losses_.merged = loss_alone(BaseSource::from_folder(merged), Storage::automatic);
    return losses_;
  }

 private:
  // The reference's values have been kept, so this needs no second base.
  double loss_alone(const BaseSource& source, Storage storage) {
    Model model(source, storage, std::array{without_adapter()});
    give_score_head(model.adapter());
    return evaluations_of(model).front().loss;
  }

  AdapterRequest without_adapter() const {
    const Vocabulary& vocabulary = trained_.built.vocabulary;
    return {no_adapter(), {.rows = vocabulary.rows, .score = vocabulary.score}};
  }

  // A merge writes the head as it is, so every model is scored with the trained one.
  void give_score_head(AdapterSet& empty) const {
    if (!trained_.built.vocabulary.score) return;
    empty.parameters.allocate(platform_.device(), at::kFloat, at::kFloat);
    score_weight(empty).value.copy_(score_weight(trained_.built.model->adapter()).value);
  }

  std::vector<Evaluation> evaluations_of(const Model& model) {
    options_.check_stop();
    std::vector<Evaluation> evaluations =
        evaluate_model(platform_, trained_.config, model, data_, should_stop_);
    if (evaluations.empty()) options_.check_stop();
    TORCH_CHECK(!evaluations.empty(), "an evaluation was stopped, and the request is gone");
    return evaluations;
  }

  const Platform& platform_;
  const Trained& trained_;
  std::unique_ptr<Objective> objective_;
  TaskRunner data_;
  const MergeOptions& options_;
  std::function<bool()> should_stop_;
  MergeLosses losses_;
};

[[noreturn]] void throw_stopped(const std::string& reason) {
  throw StoppedError("the merge was stopped for {}, and nothing was written. The same command merges again",
                     reason);
}

}  // namespace

void check_export(const Trained& trained) {
  if (trained.config.adapter.type != AdapterType::full)
    check_destination(request_for(trained, OutputKind::adapter));
}

void check_merge_settings(const Trained& trained) {
  check_mergeable(trained);
  check_merge_dtype(trained.built.model->layout(), merge_options(trained));
}

void check_merge(const Trained& trained) {
  check_mergeable(trained);
  const Model& model = *trained.built.model;
  check_merge(model.layout(), model.edits(model.adapter()), merge_options(trained));
}

void export_adapter(const Platform& platform, const Trained& trained) {
  const Config& config = trained.config;
  const CollectedExperts experts(platform, trained.built.model->adapter().parameters);
  dist::on_rank_zero(platform.job, "writing the adapter", [&] {
    OutputWriter writer(request_for(trained, OutputKind::adapter), origin_for(trained, OutputKind::adapter));
    if (!writer.is_needed()) return "";
    PeftExport contents = peft_export(*trained.built.model, trained.built.model->adapter());
    contents.base_model = config.model.path;
    const std::string commit = fs::path(trained.base.snapshot).filename().string();
    if (!fs::path(config.model.path).is_absolute())
      contents.revision = commit.empty() ? config.model.revision : commit;
    contents.record.update({{"base", trained.base.identity.json()}, {"commit", commit}});
    if (trained.base.source.as_first_read()) contents.record["first_reading"] = true;
    if (trained.origin.step) contents.record["step"] = contents.card["steps"] = *trained.origin.step;
    if (trained.eval_loss) contents.card["eval_loss"] = *trained.eval_loss;
    if (const RunRecord* record = trained.record) {
      contents.card.update(record->settings);
      const auto start = record->fingerprints.find("adapter.init_from");
      if (start != record->fingerprints.end()) contents.record["started_from"] = start->second;
    }

    const fs::path folder = writer.draft();
    write_files(folder, trained.tokenizer);
    write_peft_files(folder, contents);
    writer.commit();
    info("Wrote the adapter{} to {}",
         trained.origin.step ? fmt::format(" of step {}", *trained.origin.step) : "",
         config.export_adapter.output.string());
    return "";
  });
}

void merge_adapter(const Platform& platform, const Trained& trained, const std::optional<StoreRef>& eval,
                   const std::function<std::optional<std::string>()>& stop_reason) {
  dist::Job& job = platform.job;
  std::unique_ptr<OutputWriter> writer;  // on rank 0
  {
    const dist::Job::LongWork patience(job, "checking the merge's folder");
    const bool needed = dist::rank_zero_finds(job, [&] {
      check_merge(trained);
      writer = std::make_unique<OutputWriter>(request_for(trained, OutputKind::merge),
                                              origin_for(trained, OutputKind::merge), [&] {
                                                if (const std::optional<std::string> reason = stop_reason())
                                                  throw_stopped(*reason);
                                              });
      return writer->is_needed();
    });
    if (!needed) return;
  }

  const Model& model = *trained.built.model;
  const CollectedExperts experts(platform, trained.built.model->adapter().parameters);
  MergeOptions options = merge_options(trained);
  options.check_stop = [&] {
    for (const std::string& reason : job.all_gather(stop_reason().value_or(""))) {
      if (!reason.empty()) throw_stopped(reason);
    }
  };
  const ModelEdits edits = model.edits(model.adapter());
  std::optional<MergeJudge> judge;
  fs::path folder;
  const auto attempt = [&] {
    folder = dist::on_rank_zero(job, "merging", [&] { return writer->draft().string(); });
    MergeReport report =
        merge_model(job, platform.device(), *platform.kernels, model.layout(), edits, options, folder);
    if (eval && !judge)
      judge.emplace(platform, trained, *eval, options, [&] { return stop_reason().has_value(); });
    if (judge) report.losses = judge->score(folder);
    return report;
  };

  MergeReport report = attempt();
  // merge.rounding=auto chooses from the weights alone, so if the loss shows a bad merge, retry with nearest
  // rounding. There is no retry if the user chose the rounding, or merge.base=original.
  const bool is_default =
      options.settings.rounding == MergeRounding::automatic && options.settings.base == MergeBase::trained;
  if (is_default && report.losses && report.losses->lost_the_gain()) {
    const double first = *report.losses->gain_kept();
    info("That merge kept only {:.1f}% of the adapter's gain in loss. Trying merge.rounding=nearest",
         100 * first);
    options.settings.rounding = MergeRounding::nearest;
    report = attempt();
    if (report.losses->lost_the_gain()) {
      dist::on_rank_zero(job, "removing the merge", [&] {
        writer.reset();
        return "";
      });
      throw MergeRefused(
          "the merge would keep only {:.1f}% of the adapter's gain in loss, or {:.1f}% when rounded to "
          "nearest, so it was not written. Use merge.dtype={}",
          100 * first, 100 * *report.losses->gain_kept(), job.broadcast(report.wider_dtype()));
    }
  }
  const std::string refusal = dist::on_rank_zero(job, "writing the merged model", [&]() -> std::string {
    // If this fails, the draft must be gone before the other ranks hear of it, and end the job.
    const std::unique_ptr<OutputWriter> own = std::move(writer);
    if (is_default && !report.losses && report.clamping_lost_the_delta()) {
      return fmt::format(
          "the merged values do not fit the format's range, so only {:.1f}% of the adapter's delta would be "
          "kept, and nothing was written. Use merge.dtype={}",
          100 * report.overall().kept(), report.wider_dtype());
    }
    write_file(folder / kMergeReportFile, json_text(report.json()));
    own->commit();
    print_merge_report(report);
    return "";
  });
  if (!refusal.empty()) throw MergeRefused("{}", refusal);
}

}  // namespace upcast
