#include "src/run/plan_changes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/config/settings.h"
#include "src/config/sources.h"
#include "src/support/error.h"
#include "src/support/json.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr std::string_view kHoldsOutTrained = "examples that were trained on would be held out";

Config recorded_config(const ChosenAdapter& resumed) {
  return with_recorded_settings(load_config("", {}), resumed.record->settings, resumed.location);
}

// Whether the change can make the same data files tokenize differently.
bool shapes_tokens(const Change& change) {
  return change.key.starts_with("data.") && change.key != "data.shuffle" && change.key != "data.train";
}

bool shapes_rates(const Change& change) {
  return change.key == "optimizer.schedule" || change.key == "optimizer.warmup_steps" ||
         change.key == "optimizer.min_lr_ratio" || change.key.starts_with("optimizer.decay_");
}

// Why no run can take the change, if that is so.
std::optional<std::string_view> obstacle(const Change& change, const Config& config) {
  const std::string& key = change.key;
  if (key.starts_with("adapter.") && key != "adapter.lora_dropout")
    return "the trained values would not mean the same";
  if (key == "model.new_tokens" || key == "model.special_tokens" || key == "model.untrained_rows")
    return "it decides which rows train";
  if (key == "model.eos_token" || key == "model.pad_token") return "a run keeps its tokenizer";
  if (key == "objective.type")
    return "a new objective starts a new run, with this one's adapter as adapter.init_from";
  if (key == "optimizer.name") return "the saved moments are of the other kind";
  if (key == "data.eval" && config.data.eval.fraction) return kHoldsOutTrained;
  return std::nullopt;
}

std::string listing(const std::vector<Change>& changes) {
  std::string text;
  for (const auto& [key, how] : changes) text += fmt::format("\n  {}: {}", key, how);
  return text;
}

bool has(const std::vector<Change>& changes, std::string_view key) {
  return std::ranges::find(changes, key, &Change::key) != changes.end();
}

std::string fingerprint(const RunRecord& record, const std::string& key) {
  const auto found = record.fingerprints.find(key);
  return found == record.fingerprints.end() ? "" : found->second;
}

std::vector<Change> all_changes(const RunRecord& before, const RunRecord& now, bool new_template) {
  std::vector<Change> changes = changed_settings(before.settings, now.settings);
  // A migrated checkpoint says `auto` only if its compute type is unknown, so there is nothing to compare.
  if (before.settings.at("precision.compute") == "auto")
    std::erase_if(changes, [](const Change& change) { return change.key == "precision.compute"; });
  if (new_template) changes.push_back({"data.chat_template", "it is another template"});
  if (compare_bases(before.base, now.base) != Likeness::same)
    changes.push_back({"model.path", "the contents have changed"});

  const bool same_tokens = fingerprint(before, "data.train") == fingerprint(now, "data.train");
  // A run may have to add one of these keys for its data to be accepted. That is no change if
  // the tokens are equal.
  std::erase_if(changes, [&](const Change& change) {
    return same_tokens &&
           (change.key == "data.ignore" || change.key == "data.text_unit" || change.key == "data.format");
  });
  // Labels other than the run's have been refused by now, so this one only names them or stops doing so.
  std::erase_if(changes, [](const Change& change) { return change.key == "objective.labels"; });
  // A checkpoint of format version 1 has no hash of the files.
  const std::string files = fingerprint(before, "data.files");
  const bool same_files = files == fingerprint(now, "data.files");
  if (!same_tokens && !(std::ranges::any_of(changes, shapes_tokens) && (files.empty() || same_files))) {
    constexpr std::string_view kCorrected =
        "this release has corrected how these records are read (see CHANGELOG.md), and the run would go on "
        "with the corrected tokens";
    const char* changed = now.settings.at("data.train").front().is_object()
                              ? "the sources, their contents or their settings have changed"
                              : "the contents have changed";
    std::erase_if(changes, [](const Change& change) { return change.key == "data.train"; });  // its shares
    changes.push_back({"data.train", same_files      ? std::string(kCorrected)
                                     : files.empty() ? fmt::format("{}, or {}", changed, kCorrected)
                                                     : changed});
  }
  return changes;
}

bool is_allowed(const Change& change, const Config& config, const RunRecord& now, const Json& accepted) {
  const auto allows = [&](const char* key) { return change_allowed(config.checkpoint.allow_changes, key); };
  if (allows(change.key.c_str())) return true;
  // model.revision also permits other model contents, and data.train another chat template.
  if (change.key == "model.path") return allows("model.revision");
  if (change.key == "data.chat_template") return allows("data.train");
  if (change.key == "train.global_batch_tokens" && allows("train.global_batch_size")) return true;
  if (change.key == "train.max_steps" && !config.train.max_steps && allows("train.epochs")) return true;
  return change.key != "data.train" && accepted.contains(change.key) &&
         accepted[change.key] == now.settings.at(change.key);
}

// Where each source of the new mixture goes on: one that is unchanged, from where it was. Sources that were
// shuffled together have no places of their own.
std::vector<Cursor> carried_cursors(const Progress& progress, const Position& reached,
                                    const TokenStore& train, bool other_examples) {
  std::vector<Cursor> before = progress.sources.size() == 1 ? std::vector{reached.data} : reached.sources;
  if (!other_examples || before.empty()) return before;
  std::vector<Cursor> cursors;
  for (const SourceStore& source : train.sources()) {
    const auto old = std::ranges::find(progress.sources, source.fingerprint, &Progress::Source::fingerprint);
    cursors.push_back(old == progress.sources.end() ? Cursor() : before.at(old - progress.sources.begin()));
  }
  return cursors;
}

// Which records a source holds out depends on how many it has.
std::vector<Change> changed_limits(const Config& before, const Config& now) {
  const auto text = [](std::optional<int64_t> limit) { return limit ? std::to_string(*limit) : "null"; };
  std::vector<Change> changes;
  for (const DataSource& source : now.data.train) {
    const auto old = std::ranges::find_if(before.data.train, [&](const DataSource& other) {
      return other.files == source.files || other.name == source.name;
    });
    if (old == before.data.train.end() || old->limit == source.limit) continue;
    changes.push_back({"data.train", fmt::format("the limit of {} was {}, now {}", brief(source.name),
                                                 text(old->limit), text(source.limit))});
  }
  return changes;
}

bool has_lost_a_source(const Progress& before, const Progress& now) {
  return before.sources.empty() || std::ranges::any_of(before.sources, [&](const Progress::Source& source) {
           return std::ranges::count(now.sources, source.fingerprint, &Progress::Source::fingerprint) == 0;
         });
}

// Restarts the batch plan at the current position after a change of the batch size, the order, the mixture or
// the data. The position counts examples, so each is still seen once per epoch. With other examples, the
// epoch starts again.
void move_plan(Progress& progress, const Config& before, const Config& config,
               const std::vector<Change>& changes, const TokenStore* train, bool same_files,
               bool same_tokens) {
  const bool in_tokens = before.train.global_batch_tokens.has_value();
  bool other_examples = has(changes, "data.train") && !same_files;
  if (train != nullptr) {
    other_examples |=
        train->size() != progress.examples ||
        (!progress.sources.empty() &&
         !std::ranges::equal(source_sizes(*train), progress.sources, {}, {}, &Progress::Source::examples));
  }
  const bool other_batches =
      has(changes, "train.global_batch_size") || has(changes, "train.global_batch_tokens") ||
      has(changes, "train.seed") || has(changes, "data.shuffle") ||
      shares_of(before.data.train) != shares_of(config.data.train) || (in_tokens && !same_tokens);
  if (other_examples || other_batches) {
    const Position reached =
        in_tokens ? progress.position : progress.batches(before).position_after(progress.step);
    progress.plan_start = reached;
    if (other_examples) progress.plan_start.data.offset = 0;
    if (train != nullptr)
      progress.plan_start.sources = carried_cursors(progress, reached, *train, other_examples);
  }
  if (train != nullptr) progress.take_data(config, *train);
}

void refuse_without_effect(const Config& config, const Progress& progress, const std::vector<Change>& changes,
                           const std::string& location) {
  if (changes.empty()) return;
  const int64_t total = progress.total_steps(config);
  if (total < progress.step) {
    throw InputError(
        "the run would end at step {}, and {} is past that. To use an earlier step, give it to `upcast "
        "export` or `upcast merge` in checkpoint.from",
        total, location);
  }
  if (std::ranges::all_of(changes, &Change::is_length)) return;
  std::vector<std::string> keys = {"train.max_steps"};
  for (const Change& change : changes) {
    if (change.key != keys.front()) keys.push_back(change.key);
  }
  const bool stopped_early = progress.stopped_early(config);
  if (total > progress.step && !stopped_early) return;
  throw InputError(
      "the run has finished at step {}, so this would have no effect:{}\n"
      "Undo the change, choose another output, or train on with {}train.max_steps={} "
      "'checkpoint.allow_changes=[{}]'",
      progress.step, listing(changes), stopped_early ? "train.early_stopping= " : "",
      std::max(total, 2 * progress.step), fmt::join(keys, ", "));
}

}  // namespace

void settle_resumed_settings(ChosenAdapter& resumed) {
  Config& config = resumed.config;
  std::vector<Change> changes = changed_settings(resumed.record->settings, result_settings(config));
  if (has(changes, "train.epochs") && !has(changes, "train.max_steps") && config.train.max_steps) {
    if (config.set_at.contains("train.max_steps")) {
      throw InputError(
          "train.epochs has no effect while train.max_steps is set, as it is at {}. Add train.max_steps= and "
          "'checkpoint.allow_changes=[{}]'",
          config.set_at.at("train.max_steps"), "train.epochs");
    }
    config.train.max_steps.reset();
  }

  std::erase_if(changes, [&](const Change& change) { return !obstacle(change, config); });
  for (Change& change : changes) change.how += fmt::format(" ({})", *obstacle(change, config));
  if (config.data.eval.fraction) {
    for (const auto& [key, how] : changed_limits(recorded_config(resumed), config))
      changes.push_back({key, fmt::format("{} ({})", how, kHoldsOutTrained)});
  }
  if (changes.empty()) return;
  throw InputError(
      "cannot resume from {}, because a run cannot change this:{}\nUndo the change, or choose another output",
      resumed.location, listing(changes));
}

Progress resume_under(const Config& config, const RunRecord& now, const TokenStore* train,
                      const ChosenAdapter& resumed, const Json& accepted, bool new_template) {
  const RunRecord& record = *resumed.record;
  const Config before = recorded_config(resumed);
  const std::vector<Change> changes = all_changes(record, now, new_template);

  Progress progress = resumed.progress;
  if (progress.examples == 0) progress.examples = train->size();
  const RateCurve old_curve = progress.curve(before);
  const bool other_tokens = fingerprint(record, "data.train") != fingerprint(now, "data.train");
  move_plan(progress, before, config, changes, train,
            fingerprint(record, "data.files") == fingerprint(now, "data.files"), !other_tokens);
  refuse_without_effect(config, progress, changes, resumed.location);

  std::vector<Change> refused = changes;
  std::erase_if(refused, [&](const Change& change) { return is_allowed(change, config, now, accepted); });
  if (!refused.empty()) {
    std::vector<std::string> keys = config.checkpoint.allow_changes;
    for (const Change& change : refused) keys.push_back(change.key);
    throw InputError(
        "cannot resume from {}, because the result would change:{}\n"
        "Undo the change, choose another output, or go on with 'checkpoint.allow_changes=[{}]'",
        resumed.location, listing(refused), fmt::join(keys, ", "));
  }
  for (const auto& [key, how] : changes) info("Allowed change: {}: {}", key, how);

  if (other_tokens && progress.plan_start.step == progress.step && progress.plan_start.data.offset == 0)
    info("Epoch {} starts from the beginning of the new data", progress.plan_start.data.epoch + 1);
  if (config.data.eval.fraction && other_tokens &&
      fingerprint(record, "data.files") != fingerprint(now, "data.files") &&
      has_lost_a_source(resumed.progress, progress)) {
    warn(
        "data.eval: the share is held out anew from data that has changed, so it may have records that were "
        "trained on. "
        "A file in data.eval avoids that");
  }
  const bool other_loss =
      std::ranges::any_of(changes, [](const Change& change) { return change.key.starts_with("objective."); });
  if (other_tokens || other_loss || has(changes, "model.path")) progress.first_update.reset();
  if (has(changes, "precision.loss_scale.initial")) progress.scaler.reset();
  if (progress.scaler)
    progress.scaler->scale = std::max(progress.scaler->scale, config.precision.loss_scale.minimum);
  // The metrics of a run at step 0 start afresh.
  if (progress.step == 0) progress.latest_evaluation.reset();

  const RateCurve curve = progress.curve(config);
  curve.check();
  if (curve.total_steps != old_curve.total_steps || std::ranges::any_of(changes, shapes_rates)) {
    progress.ramp = ramp_between(old_curve, curve, progress.step);
    if (progress.ramp && progress.ramp->steps > 0) {
      info("The learning rate warms up again, from {:.2e} to the new curve, over {} steps",
           progress.ramp->from * config.optimizer.learning_rate, progress.ramp->steps);
    }
    const std::optional<int64_t> stable = old_curve.last_stable_step();
    if (stable > 0 && progress.step > stable && curve.last_stable_step() > progress.step)
      info("The decay began after step {0}. checkpoint.from={0} would extend the run from there", *stable);
  }
  return progress;
}

}  // namespace upcast
