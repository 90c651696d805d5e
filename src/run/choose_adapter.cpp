#include "src/run/choose_adapter.h"

#include "dist/together.h"
#include "src/checkpoint/manifest.h"
#include "src/config/override_word.h"
#include "src/config/settings.h"
#include "src/data/tokenizer_entry.h"
#include "src/run/migrate.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/parameter_values.h"

namespace upcast {
namespace {

using Kind = CheckpointChoice::Kind;

constexpr const char* kInitFrom = "adapter.init_from";
constexpr const char* kWeightsFile = "adapter_model.safetensors";

std::string newest_checkpoint(dist::Job& job, const fs::path& output) {
  return dist::on_rank_zero(job, [&] {
    const std::vector<ListedCheckpoint> listed = list_checkpoints(output);
    return listed.empty() ? "" : listed.back().folder.string();
  });
}

// A training job may prune the checkpoint while it is being read. It has then committed a newer one, and the
// choice is made again.
ChosenAdapter read_checkpoint(dist::Job& job, const fs::path& output, const CheckpointChoice& from,
                              OnDamage on_damage) {
  while (true) {
    const std::string newest = newest_checkpoint(job, output);
    try {
      // Not in braces: if an initializer throws, GCC 12 destroys the config's default values twice.
      ChosenAdapter chosen;
      chosen.checkpoint = open_checkpoint(job, output, from, on_damage);
      if (!chosen.checkpoint) return chosen;
      const dist::Job::LongWork patience(job, "reading a checkpoint");
      dist::together(job, [&] {
        Json progress;
        chosen.record = read_record(*chosen.checkpoint, progress);
        chosen.progress = Progress::from_json(progress);
        chosen.share = read_share(job, *chosen.checkpoint);
        return "";
      });
      chosen.location = chosen.checkpoint->location();
      chosen.base = chosen.record->base;
      chosen.origin.step = chosen.progress.step;
      chosen.eval_loss = chosen.checkpoint->state().eval_loss;
      return chosen;
    } catch (const std::runtime_error&) {
      if (newest_checkpoint(job, output) == newest) throw;
    }
  }
}

// Reads the adapter in `folder`, whose settings take the place of the config's.
void read_folder(ChosenAdapter& chosen, const fs::path& folder, const PeftConfig& peft) {
  chosen.location = "the adapter in " + folder.string();
  chosen.tensors.emplace(folder, peft);
  if (!peft.record.contains("base")) return;
  try {
    chosen.base = BaseIdentity::from_json(peft.record["base"]);
  } catch (const Json::exception& error) {
    throw InputError("{} has a damaged record of its base: {}", (folder / kWeightsFile).string(),
                     error.what());
  }
}

ChosenAdapter read_init_from(Config config) {
  ChosenAdapter chosen{.config = std::move(config)};
  const fs::path folder = chosen.config.adapter.init_from.value();
  read_folder(chosen, folder, adopt_init_from(chosen.config));
  chosen.weights_hash = hash_file(folder / kWeightsFile);
  return chosen;
}

// Reads the run's exported adapter when its checkpoint is gone. The RunRecord is rebuilt from the run's
// config.yaml and the adapter's own files.
ChosenAdapter read_own_adapter(const Config& given, const RunFolder& folder, const fs::path& path) {
  const Output adapter = read_output(path).value();
  if (!adapter.is_whole()) {
    throw InputError(
        "{} has no checkpoint of its result, and the files in {} are no longer those that it wrote. To use "
        "them as they are, add {}",
        given.output.string(), path.string(), override_word("adapter.init_from", path.string()));
  }
  const Json settings = folder.settings.is_null() ? result_settings(given) : folder.settings;
  ChosenAdapter chosen{
      .config = with_trained_settings(given, settings, (given.output / kConfigFile).string()),
      .origin = adapter.origin};
  const PeftConfig peft = read_peft_config(path);
  const bool autocast = chosen.config.adapter.autocast_adapter_dtype;
  chosen.config.adapter = peft.adapter;
  chosen.config.adapter.autocast_adapter_dtype = autocast;
  chosen.config.adapter.init_from = path;
  read_folder(chosen, path, peft);
  RunRecord& record = chosen.record.emplace();
  record.settings = settings;
  if (peft.record.contains("started_from")) record.fingerprints[kInitFrom] = peft.record["started_from"];
  record.snapshot = peft.record.is_object() ? peft.record.value("commit", "") : "";
  record.first_reading = !peft.record.is_object() || peft.record.value("first_reading", false);
  record.text = adapter.files ? KeptText{.tokenizer = read_tokenizer_files(path), .date = adapter.origin.date}
                              : migrate_tokenizer(path, settings.at("data.chat_template").is_string());
  return chosen;
}

// Whether the user's adapter.init_from is not the adapter that the run started from. A folder that is gone
// cannot be hashed, and is assumed to be the run's, unless the command line gives it under a new path.
bool names_another_adapter(const Config& given, const Json& settings, const Fingerprints& fingerprints) {
  if (!given.adapter.init_from || !given.set_at.contains(kInitFrom)) return false;
  const fs::path& folder = *given.adapter.init_from;
  const Json recorded = settings.value(kInitFrom, Json());
  const bool same_place = recorded == folder.string();
  const auto fingerprint = fingerprints.find(kInitFrom);
  if (fingerprint == fingerprints.end()) return !same_place;
  if (!fs::exists(folder)) return !same_place && given.on_command_line(kInitFrom);
  return !fs::exists(folder / kWeightsFile) || hash_file(folder / kWeightsFile) != fingerprint->second;
}

// Restores the recorded adapter.init_from if the user has cleared it. Whether it is set affects how the
// embedding and the head are tied, which must not change within a run.
void keep_init_from(Config& config, const Json& settings) {
  const Json recorded = settings.value(kInitFrom, Json());
  if (!config.adapter.init_from && recorded.is_string())
    config.adapter.init_from = recorded.get<std::string>();
}

// For an adapter.init_from that has its own tokenizer: drops the tokenizer and template settings that came
// from the run's config.yaml, because those describe the run's adapter and not this one.
Config without_the_runs_tokenizer(Config config) {
  if (!fs::exists(*config.adapter.init_from / "tokenizer_config.json")) return config;
  if (!config.set_at.contains("model.tokenizer")) config.model.tokenizer.clear();
  if (!config.set_at.contains("model.new_tokens")) config.model.new_tokens.clear();
  if (!config.set_at.contains("model.special_tokens")) config.model.special_tokens.clear();
  if (!config.set_at.contains("model.eos_token")) config.model.eos_token.clear();
  if (!config.set_at.contains("model.pad_token")) config.model.pad_token.clear();
  if (!config.set_at.contains("data.chat_template")) config.data.chat_template.reset();
  return config;
}

// adapter.init_from, for the commands that do not train. A score head says what its objective is.
ChosenAdapter read_to_use(const Config& given) {
  ChosenAdapter chosen = read_init_from(without_the_runs_tokenizer(given));
  const std::optional<ScoreHead>& head = chosen.tensors->score_head();
  if (head && !given.set_at.contains("objective.type"))
    chosen.config.objective = {.type = head->labels.size() == 1 ? ObjectiveType::reward
                                                                : ObjectiveType::classify};
  return chosen;
}

void refuse_to_start_again(const Config& config) {
  for (const Output& output : outputs_of(config.output)) {
    const fs::path folder = real_path(output.folder);
    const bool is_in_the_way = std::ranges::any_of(
        written_by_training(config), [&](const fs::path& path) { return real_path(path) == folder; });
    if (!output.origin.step || !is_in_the_way) continue;
    throw InputError(
        "{} has no checkpoint to resume from, but {} holds {}, and a new run would take its place. "
        "Choose another output{}",
        config.output.string(), output.folder.string(), describe(output, std::nullopt),
        output.kind == OutputKind::adapter
            ? fmt::format(", with {} to train on from there",
                          override_word("adapter.init_from", output.folder.string()))
            : "");
  }
}

// Whether to resume from the newest checkpoint instead of rolling back to checkpoint.from again. Relaunching
// the same command must not discard its progress, but a command with other settings is a new attempt.
bool continues_branch(const Config& given, const ChosenAdapter& newest) {
  const Json& saved = newest.record->settings;
  const Json now = result_settings(with_recorded_settings(given, saved, newest.location));
  // In a config file, checkpoint.from stays there for later launches. So a change of the run's length or of
  // its data's path does not count as a new attempt.
  if (!given.on_command_line("checkpoint.from"))
    return std::ranges::all_of(changed_settings(saved, now), &Change::is_length);
  const auto stop = given.train.stop_after_steps;
  return changed_settings(saved, now).empty() && saved.at("data.train") == now.at("data.train") &&
         !(stop && *stop < newest.progress.step);
}

// Called when the output holds no run. If the config is for training and its output is the default or from
// the command line, the user is probably in the wrong folder. Refuse then, or the base or the starting
// adapter would be mistaken for the run's result.
void refuse_if_run_is_elsewhere(const Config& given) {
  const bool trains = given.set_at.contains("data.train") && !given.on_command_line("data.train");
  const bool output_is_fixed = given.set_at.contains("output") && !given.on_command_line("output");
  if (!trains || output_is_fixed || given.on_command_line("model.path") || given.on_command_line(kInitFrom))
    return;
  throw InputError(
      "there is no run in {}. Give the run's folder in place of the config file, or run this where `upcast "
      "train` ran. To use {} instead, add {}={}",
      given.output.string(), given.adapter.init_from ? "the starting adapter" : "the base model",
      given.adapter.init_from ? kInitFrom : "model.path",
      given.adapter.init_from ? given.adapter.init_from->string() : given.model.path);
}

ChosenAdapter choose_without_run(const Config& given, const RunFolder& folder) {
  if (!folder.has_started) {
    refuse_if_run_is_elsewhere(given);
  } else if (folder.has_trained && !given.on_command_line(kInitFrom)) {
    if (given.adapter.type == AdapterType::full && fs::exists(given.merge.output / "config.json")) {
      throw InputError(
          "the run in {} has no checkpoint. To use the model that it wrote, give model.path={} in place of "
          "the run",
          given.output.string(), given.merge.output.string());
    }
    throw InputError(
        "the run in {} has no checkpoint and no adapter. If it is training, wait for its first checkpoint",
        given.output.string());
  }
  if (!given.adapter.init_from) return {.config = given};
  info("{} holds no checkpoint: using the adapter in {}", given.output.string(),
       given.adapter.init_from->string());
  return read_to_use(given);
}

// The run's result, or what checkpoint.from names. Its config is left for the caller to resolve.
ChosenAdapter read_result(dist::Job& job, const Config& given, const RunFolder& folder,
                          fs::path& own_adapter) {
  // In a config file, checkpoint.from may only say where training was rolled back to, and not
  // which step to use.
  const bool is_start = is_on_branch(given, folder) && !given.on_command_line("checkpoint.from");
  const Kind kind = given.checkpoint.from.kind;
  if (kind != Kind::unset && !is_start && (kind != Kind::latest || folder.newest_step)) {
    ChosenAdapter named = read_checkpoint(job, given.output, given.checkpoint.from, OnDamage::fail);
    named.progress.diverged = false;  // a step that the user names is allowed even if the run diverged
    return named;
  }

  const bool is_named =
      given.set_at.contains("checkpoint.result") && given.checkpoint.result != RunResult::automatic;
  const bool wants_best =
      is_named || folder.settings.is_null() ? result_is_best(given) : folder.result_is_best;
  own_adapter = dist::on_rank_zero(job, [&] {
    const std::optional<Output> adapter =
        adapter_in_place_of_checkpoints(given.output, look_at_run_folder(given.output), wants_best);
    const Json best = folder.summary.is_object() ? folder.summary.value("best_step", Json()) : Json();
    if (adapter && is_named && wants_best && best != adapter->origin.step.value()) {
      throw InputError(
          "checkpoint.result is best, but {} has neither a checkpoint nor an adapter of its best step. "
          "checkpoint.result=last takes {}",
          given.output.string(), describe(*adapter, std::nullopt));
    }
    return adapter ? adapter->folder.string() : "";
  });
  ChosenAdapter chosen;
  if (own_adapter.empty()) chosen = read_checkpoint(job, given.output, {}, OnDamage::fail);
  const Progress progress = chosen.progress;
  if (wants_best && progress.best_evaluation && progress.best_evaluation->step != progress.step) {
    chosen = read_checkpoint(job, given.output, {Kind::best}, OnDamage::fail);
    if (chosen.progress.step == progress.best_evaluation->step)
      chosen.eval_loss = progress.best_evaluation->loss;
  }
  // In a run that diverged, only the best step is usable, and only if its evaluation loss is sound.
  chosen.progress.diverged = progress.diverged && !progress.has_sound_step(chosen.progress.step);
  chosen.asker = is_named && wants_best != folder.result_is_best ? Asker::user : Asker::command;
  return chosen;
}

}  // namespace

bool is_on_branch(const Config& given, const RunFolder& folder) {
  return folder.newest_step && !folder.branch.empty() && folder.branch == branch_name(given);
}

ChosenAdapter choose_start(dist::Job& job, const Config& given, const RunFolder& folder) {
  ChosenAdapter chosen;
  if (is_on_branch(given, folder)) {
    chosen = read_checkpoint(job, given.output, {}, OnDamage::fall_back);
    if (continues_branch(given, chosen)) {
      info("The run has gone back to this checkpoint.from already, so it goes on from its newest checkpoint");
    } else {
      chosen = {};
    }
  }
  if (!chosen.checkpoint)
    chosen = read_checkpoint(job, given.output, given.checkpoint.from, OnDamage::fall_back);

  if (!chosen.checkpoint) {
    dist::on_rank_zero(job, [&] {
      refuse_to_start_again(given);
      return "";
    });
    return given.adapter.init_from ? read_init_from(given) : ChosenAdapter{.config = given};
  }

  const RunRecord& record = *chosen.record;
  chosen.config = with_recorded_settings(given, record.settings, chosen.location);
  keep_init_from(chosen.config, record.settings);
  if (names_another_adapter(given, record.settings, record.fingerprints)) {
    const bool same_place = record.settings.value(kInitFrom, Json()) == given.adapter.init_from->string();
    if (!same_place || !change_allowed(given.checkpoint.allow_changes, kInitFrom)) {
      throw InputError(
          "adapter.init_from: the run in {} did not start from the adapter that is now in {}. To start from "
          "that one, choose another output. To resume the run, add adapter.init_from=",
          given.output.string(), given.adapter.init_from->string());
    }
  }
  return chosen;
}

ChosenAdapter choose_trained(dist::Job& job, const Config& given, const RunFolder& folder) {
  fs::path own_adapter;
  ChosenAdapter chosen = read_result(job, given, folder, own_adapter);
  if (!chosen.checkpoint && own_adapter.empty()) return choose_without_run(given, folder);

  Json settings = folder.settings.is_null() ? Json::object() : folder.settings;
  Fingerprints fingerprints;
  if (chosen.record) {
    settings = chosen.record->settings;
    fingerprints = chosen.record->fingerprints;
  } else if (given.adapter.init_from) {
    const Json record = read_peft_config(own_adapter).record;
    if (record.contains("started_from")) fingerprints[kInitFrom] = record["started_from"];
  }
  if (names_another_adapter(given, settings, fingerprints)) {
    const std::string named = given.adapter.init_from->string();
    const Json recorded = settings.value(kInitFrom, Json());
    const bool may_have_moved =
        recorded.is_string() && !fingerprints.contains(kInitFrom) && !given.on_command_line(kInitFrom);
    if (given.on_command_line("checkpoint.from") || recorded == named || may_have_moved) {
      throw InputError(
          "the run in {} did not start from the adapter that is now in {}, so it is unclear which to use. "
          "For the run's, add adapter.init_from= and for the other, choose another output",
          given.output.string(), named);
    }
    info("Using the adapter in {}, and not the run in {}, which did not start from it", named,
         given.output.string());
    return read_to_use(given);
  }

  if (chosen.checkpoint) {
    chosen.config = with_trained_settings(given, settings, chosen.location);
    keep_init_from(chosen.config, settings);
    info("Using the checkpoint of step {} in {}", chosen.progress.step, chosen.location);
    return chosen;
  }
  const Asker asker = chosen.asker;
  chosen = read_own_adapter(given, folder, own_adapter);
  chosen.asker = asker;
  info("Using the adapter of step {} in {}, since its checkpoint is gone", *chosen.origin.step,
       own_adapter.string());
  return chosen;
}

}  // namespace upcast
