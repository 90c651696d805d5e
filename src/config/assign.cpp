// Sets keys through the schema, and checks the constraints between keys.
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "src/config/schema.h"
#include "src/config/settings.h"
#include "src/support/error.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

class Checker {
 public:
  explicit Checker(const Assignments& assignments) : assignments_(assignments) {}
  std::vector<std::string> problems;

  bool given(const std::string& key) const {
    const auto found = assignments_.find(key);
    return found != assignments_.end() && found->second.value.kind != YamlNode::Kind::null;
  }

  // If `wrong`, records a problem. It cites the file and line of `key`, or of `other` if `key` was not given.
  void refuse_if(bool wrong, const std::string& key, std::string_view message,
                 const std::string& other = "") {
    if (!wrong) return;
    const auto found = assignments_.find(given(key) ? key : other);
    problems.push_back(
        fmt::format("{}{} {}", found == assignments_.end() ? "" : found->second.origin + ": ", key, message));
  }

  void set(const Key& key) {
    const auto found = assignments_.find(key.name);
    if (found == assignments_.end() || (!given(key.name) && !key.field.takes_null)) return;
    const auto& [value, origin, base] = found->second;
    try {
      if (key.field.set({value, base})) return;
      problems.push_back(fmt::format("{}: {} must be {}; found {}.{}", origin, key.name, key.field.type,
                                     found_text(value), did_you_mean(value.text, key.field.words)));
    } catch (const InputError& error) {
      problems.push_back(fmt::format("{}: {}: {}", origin, key.name, error.what()));
    }
  }

 private:
  static std::string found_text(const YamlNode& value) {
    if (value.kind == YamlNode::Kind::scalar || value.items.size() > 8) return value.describe();
    std::vector<std::string> items;
    items.reserve(value.items.size());
    for (const YamlNode& item : value.items) {
      items.push_back((item.key.empty() ? "" : item.key + ": ") + item.describe());
    }
    const bool is_map = value.kind == YamlNode::Kind::map;
    return fmt::format("{}{}{}", is_map ? '{' : '[', fmt::join(items, ", "), is_map ? '}' : ']');
  }

  const Assignments& assignments_;
};

template <class T>
bool has_repeats(const std::vector<T>& items) {
  return std::set<T>(items.begin(), items.end()).size() != items.size();
}

void check_adapter(const AdapterConfig& adapter, Checker& check) {
  if (adapter.type == AdapterType::oft) {
    check.refuse_if((adapter.r == 0) == (adapter.oft_block_size == 0), "adapter.oft_block_size",
                    "and adapter.r each fix the blocks: give exactly one of them, above 0.", "adapter.r");
  } else {
    check.refuse_if(adapter.r == 0, "adapter.r", "must be 1 or more; found 0.");
  }
  check.refuse_if(adapter.decompose_factor == 0, "adapter.decompose_factor",
                  "must be -1, or 1 or more; found 0.");
  check.refuse_if(adapter.lora_bias && adapter.use_dora, "adapter.lora_bias",
                  "cannot be used with adapter.use_dora. Turn one of them off.");

  const bool on_parameters = !adapter.target_parameters.empty();
  const char* conflict = "cannot be used with adapter.target_parameters. Remove one of them.";
  check.refuse_if(on_parameters && adapter.lora_dropout > 0, "adapter.lora_dropout", conflict);
  check.refuse_if(on_parameters && adapter.use_dora, "adapter.use_dora", conflict);
  check.refuse_if(on_parameters && adapter.lora_bias, "adapter.lora_bias", conflict);

  const LoraInit start = adapter.init_lora_weights;
  check.refuse_if(adapter.use_dora && (start == LoraInit::pissa || start == LoraInit::loftq),
                  "adapter.use_dora",
                  fmt::format("cannot be used with adapter.init_lora_weights={}. Remove one of them.",
                              choice_name(start)));
  check.refuse_if(start != LoraInit::loftq && check.given("adapter.loftq_config.loftq_iter"),
                  "adapter.loftq_config.loftq_iter",
                  "has no effect without adapter.init_lora_weights=loftq.");

  const ModuleSelector& targets = adapter.target_modules;
  const bool listed = !targets.all_linear && !targets.regex;
  check.refuse_if(listed && targets.names.empty() && !on_parameters, "adapter.target_modules",
                  "is empty, so nothing would be adapted. Name some modules, or use all-linear.");
  check.refuse_if(!listed && !adapter.layers_to_transform.empty(), "adapter.layers_to_transform",
                  "needs a list in adapter.target_modules, such as [q_proj, v_proj].");
  check.refuse_if(!adapter.layers_pattern.empty() && adapter.layers_to_transform.empty(),
                  "adapter.layers_pattern", "has no effect without adapter.layers_to_transform.");

  bool repeats = has_repeats(adapter.trainable_token_indices.input_embedding);
  for (const auto& [name, ids] : adapter.trainable_token_indices.by_module) repeats |= has_repeats(ids);
  check.refuse_if(repeats, "adapter.trainable_token_indices", "lists a token twice.");
}

// The defaults that depend on the objective. The rate is lower if every weight trains.
void start_objective(Config& config) {
  using enum ObjectiveType;
  const ObjectiveType type = config.objective.type;
  if (type == kto) config.objective.loss_type = {LossType::kto};
  const bool is_full = config.adapter.type == AdapterType::full;
  double& rate = config.optimizer.learning_rate;
  if (type == reward) {
    rate = is_full ? 1e-5 : 1e-4;
  } else if (type != sft && type != classify) {
    rate = is_full ? 1e-6 : 1e-5;
  } else if (is_full) {
    rate = 2e-5;
  }
}

void check_recipe(const Config& config, Checker& check) {
  const OptimizerConfig& optimizer = config.optimizer;
  const auto needs_wsd = [&](const char* key, bool is_changed) {
    check.refuse_if(is_changed && optimizer.schedule != Schedule::wsd, key,
                    fmt::format("has no effect, since optimizer.schedule is {}. Set that to wsd, or add {}=",
                                choice_name(optimizer.schedule), key));
  };
  needs_wsd("optimizer.decay_steps", optimizer.decay_steps != OptimizerConfig().decay_steps);
  needs_wsd("optimizer.decay_type", optimizer.decay_type != OptimizerConfig().decay_type);

  const Storage storage = config.model.storage;
  check.refuse_if(
      config.adapter.type == AdapterType::full &&
          (storage == Storage::fp8_e4m3 || storage == Storage::fp8_e5m2 || storage == Storage::nf4),
      "model.storage",
      "quantises frozen weights, and adapter.type=full has none. Remove it, or use adapter.type=lora.");
}

void check_objective(const Config& config, Checker& check) {
  const ObjectiveConfig& objective = config.objective;
  const std::vector<LossType>& losses = objective.loss_type;
  const auto is_for_kto = [](LossType type) { return type >= LossType::kto; };
  const auto uses = [&](std::initializer_list<LossType> types) {
    return std::ranges::find_first_of(losses, types) != losses.end();
  };
  const bool is_dpo = objective.type == ObjectiveType::dpo;
  check.refuse_if(objective.type == ObjectiveType::kto && (losses.size() > 1 || !is_for_kto(losses.front())),
                  "objective.loss_type", "must be kto or apo_zero_unpaired, since objective.type is kto.");
  check.refuse_if(is_dpo && std::ranges::any_of(losses, is_for_kto), "objective.loss_type",
                  "names a loss of unpaired examples, which needs objective.type=kto.");
  check.refuse_if(!objective.loss_weights.empty() && objective.loss_weights.size() != losses.size(),
                  "objective.loss_weights",
                  fmt::format("has {} weights, and objective.loss_type names {}. Give one weight for each.",
                              objective.loss_weights.size(), losses.size()));

  using enum LossType;
  const double smoothing = objective.label_smoothing;
  check.refuse_if(smoothing >= 0.5, "objective.label_smoothing",
                  fmt::format("must be below 0.5; found {}.", smoothing));
  check.refuse_if(is_dpo && smoothing == 0 && uses({exo_pair}), "objective.label_smoothing",
                  "must be above 0 for the exo_pair loss, which is infinite without it. 0.001 is usual.",
                  "objective.loss_type");
  check.refuse_if(objective.type == ObjectiveType::kto && uses({kto}) &&
                      config.train.global_batch_size == 1 && !config.train.global_batch_tokens,
                  "train.global_batch_size",
                  "must be 2 or more for KTO, which pairs each prompt with another example's completion.");
  check.refuse_if(has_repeats(objective.labels), "objective.labels", "lists a name twice.");
  check.refuse_if(objective.labels.size() == 1, "objective.labels", "must name two classes or more.");
  check.refuse_if(
      objective.scores() && config.generate.samples > 0, "generate.samples",
      fmt::format("needs a model that writes text, and objective.type={} trains one that scores it.",
                  choice_name(objective.type)));
}

void check_run(const Config& config, const std::vector<Key>& keys, Checker& check) {
  std::set<std::string> tokens;
  const auto is_repeated = [&](const NewToken& entry) { return !tokens.insert(entry.token).second; };
  check.refuse_if(std::ranges::any_of(config.model.new_tokens, is_repeated), "model.new_tokens",
                  "lists a token twice.");
  check.refuse_if(std::ranges::any_of(config.model.special_tokens, is_repeated), "model.special_tokens",
                  "lists a token twice, or one of model.new_tokens.");
  const LossScaleConfig& scale = config.precision.loss_scale;
  check.refuse_if(scale.initial < scale.minimum, "precision.loss_scale.initial",
                  fmt::format("is {}, below precision.loss_scale.minimum, {}.", scale.initial, scale.minimum),
                  "precision.loss_scale.minimum");
  const TrainConfig& train = config.train;
  const bool by_epoch = train.eval_strategy == Strategy::epoch;
  constexpr const char* kNeedsEval = "needs data.eval: a file, or a fraction of data.train to hold out.";
  check.refuse_if(train.eval_every && !config.evaluates(), "train.eval_every", kNeedsEval);
  check.refuse_if(by_epoch && !config.evaluates(), "train.eval_strategy", kNeedsEval);
  check.refuse_if(by_epoch && train.eval_every, "train.eval_every",
                  "has no effect, since train.eval_strategy is epoch. Remove one of them.");
  check.refuse_if(config.checkpoint.save_strategy == Strategy::epoch &&
                      config.checkpoint.every_steps != CheckpointConfig().every_steps,
                  "checkpoint.every_steps",
                  "has no effect, since checkpoint.save_strategy is epoch. Remove one of them.");
  check.refuse_if(
      train.early_stopping && !train.eval_every && !by_epoch, "train.early_stopping",
      "counts evaluations, so it needs data.eval, and train.eval_every or train.eval_strategy=epoch.");

  for (const std::string& allowed : config.checkpoint.allow_changes) {
    const bool known =
        std::ranges::any_of(keys, [&](const Key& key) { return lies_under(key.name, allowed); });
    check.refuse_if(
        !known, "checkpoint.allow_changes",
        fmt::format("names {}, which is not a key.{}", brief(allowed), suggest_key(allowed, keys)));
  }
}

}  // namespace

std::vector<std::string> assign(Config& config, const Assignments& assignments) {
  Checker check(assignments);
  AdapterConfig& adapter = config.adapter;
  for (const char* key : {"adapter.type", "objective.type"}) check.set(*find_key(schema(config), key));
  if (!check.problems.empty()) return check.problems;
  start_objective(config);
  if (adapter.type == AdapterType::full) {
    config.merge.after_training = true;  // there is no adapter to write
  } else if (adapter.type == AdapterType::oft) {
    adapter.r = 0;
  } else if (adapter.type != AdapterType::lora) {
    adapter.r = 8;
  }

  // adapter.init_from supplies its own type and settings. adopt_adapter() compares the
  // user's with them later.
  const bool from_folder = check.given("adapter.init_from");
  const bool type_is_known = check.given("adapter.type") || !from_folder;
  const std::vector<Key> keys = schema(config);
  for (const Key& key : keys) {
    if (key.applies_to(config) || (!type_is_known && !key.only_for.empty())) {
      check.set(key);
    } else if (!key.objectives.empty()) {
      const Json unused = key.field.get();
      check.set(key);
      check.refuse_if(key.field.get() != unused, key.name,
                      fmt::format("is a key of {}, and objective.type is {}. Remove it, or change the type.",
                                  key.type_names(), choice_name(config.objective.type)));
    } else if (check.given(key.name)) {
      check.refuse_if(true, key.name,
                      fmt::format("is a key of {}, and adapter.type is {}. Remove it, or change the type.",
                                  key.type_names(), choice_name(adapter.type)));
    }
  }
  if (adapter.type == AdapterType::oft && adapter.r != 0 && !check.given("adapter.oft_block_size")) {
    adapter.oft_block_size = 0;
  }
  if (!check.problems.empty()) return check.problems;  // the checks below would only add follow-on errors
  if (config.objective.scores()) leave_out_score_head(adapter);
  if (!from_folder) check_adapter(adapter, check);
  check_recipe(config, check);
  check_objective(config, check);
  check_run(config, keys, check);
  return check.problems;
}

std::string suggest_key(std::string_view unknown, const std::vector<Key>& keys) {
  // The names that TRL, transformers and Axolotl use, each with Upcast's key.
  static const std::map<std::string, std::string, std::less<>> foreign = {
      {"base_model", "model.path"},
      {"batch_size", "train.global_batch_size"},
      {"dropout", "adapter.lora_dropout"},
      {"eval_steps", "train.eval_every"},
      {"gradient_accumulation_steps", "train.global_batch_size"},
      {"gradient_checkpointing", "train.recompute"},
      {"load_in_4bit", "model.storage"},
      {"loftq_bits", "model.storage"},
      {"lora_r", "adapter.r"},
      {"loraplus_lr_ratio", "optimizer.rate_multipliers"},
      {"lr", "optimizer.learning_rate"},
      {"lr_scheduler_type", "optimizer.schedule"},
      {"max_seq_length", "data.max_length"},
      {"min_lr_rate", "optimizer.min_lr_ratio"},
      {"model_name_or_path", "model.path"},
      {"num_epochs", "train.epochs"},
      {"num_train_epochs", "train.epochs"},
      {"output_dir", "output"},
      {"per_device_train_batch_size", "train.global_batch_size"},
      {"rank", "adapter.r"},
      {"rl", "objective.type"},
      {"save_steps", "checkpoint.every_steps"},
      {"save_total_limit", "checkpoint.keep"},
      {"sequence_len", "data.max_length"},
      {"stage", "objective.type"},
      {"warmup_ratio", "optimizer.warmup_steps"},
  };
  const auto leaf = [](std::string_view name) { return name.substr(name.rfind('.') + 1); };
  if (const auto found = foreign.find(leaf(unknown)); found != foreign.end()) {
    return fmt::format(" Did you mean '{}'?", found->second);
  }
  std::vector<std::string> names;
  std::vector<std::string> leaves;
  for (const Key& key : keys) {
    for (size_t end = 0; end != std::string::npos;) {
      end = key.name.find('.', end + 1);
      names.push_back(key.name.substr(0, end));
      leaves.emplace_back(leaf(names.back()));
    }
  }
  // A right name in the wrong section comes first, then a misspelling in this section, then one in any.
  auto match = std::ranges::find(leaves, leaf(unknown));
  if (std::ranges::count(leaves, leaf(unknown)) != 1) {
    if (std::string near = did_you_mean(unknown, names); !near.empty()) return near;
    match = std::ranges::find(leaves, closest(leaf(unknown), leaves).value_or(""));
  }
  if (match == leaves.end()) return " `upcast config --help` lists the keys.";
  return fmt::format(" Did you mean '{}'?", names[match - leaves.begin()]);
}

void raise_problems(const std::vector<std::string>& problems) {
  constexpr size_t kShown = 20;
  if (problems.empty()) return;
  if (problems.size() == 1) throw InputError("{}", problems.front());
  const auto shown = std::span(problems).first(std::min(problems.size(), kShown));
  throw InputError("the config has {} problems:\n  {}{}", problems.size(), fmt::join(shown, "\n  "),
                   problems.size() > kShown ? "\n  ..." : "");
}

}  // namespace upcast
