#include "src/config/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <tuple>

#include "src/config/limits.h"
#include "src/config/peft_patterns.h"
#include "src/config/shapes.h"
#include "src/config/sources.h"

namespace upcast {
namespace {

template <class Enum>
std::vector<std::string> words_of() {
  return {kWords<Enum>.begin(), kWords<Enum>.end()};
}

template <class Enum>
Field one_of(Enum& value, const std::vector<std::string>& words = words_of<Enum>()) {
  return fields::choice(
      words, [&] { return static_cast<size_t>(value); },
      [&](size_t index) { value = static_cast<Enum>(index); });
}

using namespace fields;
using enum KeyRole;
using enum Range;

std::vector<Key> model_keys(ModelConfig& model) {
  return {
      {"model.path", location, folder_or_hub_id(model.path),
       "The base model, in Hugging Face's format. Required."},
      {"model.revision", location, text(model.revision), "The branch, tag or commit of a Hub model."},
      {"model.tokenizer", location, folder_or_hub_id(model.tokenizer),
       "Default: model.path. It may have more tokens than the model has rows."},
      {"model.storage", result, one_of(model.storage),
       "How the frozen base is held in memory. auto: as it is on disk."},
      {"model.new_tokens", result, tokens(model.new_tokens),
       "Tokens to add to the vocabulary. With like, a token's rows start as those of that text."},
      {"model.special_tokens", result, tokens(model.special_tokens),
       "The same for special tokens, which decoding can skip."},
      {"model.eos_token", result, optional_text(model.eos_token),
       "The end token, in training and in every output. Default: the tokenizer's."},
      {"model.pad_token", result, optional_text(model.pad_token),
       "The padding token of every output. Default: the tokenizer's."},
      {"model.untrained_rows", result, one_of(model.untrained_rows),
       "What to do about rows that the training data uses, and that are near zero or equal to other rows."},
  };
}

// PEFT spells the iterations of a fast SVD into the word.
Field lora_start(AdapterConfig& adapter) {
  constexpr std::string_view kFast = "pissa_niter_";
  Field field = one_of(adapter.init_lora_weights);
  field.type = "true, gaussian, pissa, pissa_niter_N with N from 1 to 1000, or loftq";
  field.shape = shapes::any_of({field.shape, shapes::matching("^pissa_niter_([1-9][0-9]{0,2}|1000)$")});
  field.get = [&adapter, kFast, get = field.get] {
    const bool is_fast = adapter.init_lora_weights == LoraInit::pissa && adapter.pissa_niter > 0;
    return is_fast ? Json(fmt::format("{}{}", kFast, adapter.pissa_niter)) : get();
  };
  field.set = [&adapter, kFast, set = field.set](const Given& given) {
    const std::string word = given.text().value_or("");
    if (!word.starts_with(kFast)) return set(given);
    adapter.init_lora_weights = LoraInit::pissa;
    const char* end = word.data() + word.size();
    return std::from_chars(word.data() + kFast.size(), end, adapter.pissa_niter).ptr == end &&
           adapter.pissa_niter >= 1 && adapter.pissa_niter <= 1000;
  };
  return field;
}

Field loftq_iterations(AdapterConfig& adapter) {
  Field field = integer(adapter.loftq_iter, 1, 1000);
  field.get = [&adapter, get = field.get] {
    return adapter.init_lora_weights == LoraInit::loftq ? get() : Json();
  };
  return field;
}

std::vector<Key> adapter_keys(AdapterConfig& adapter) {
  using enum AdapterType;
  using enum PatternUse;
  constexpr int64_t kMaxRank = 65'536;
  const std::vector adapters = {lora, loha, lokr, oft};
  const auto scaling = [](Field field) { return between(std::move(field), 1e-12, 1e12); };
  return {
      {"adapter.type", result, one_of(adapter.type),
       "The kind of adapter. full trains every weight instead. A key of another kind is an error."},
      {"adapter.r", result, integer(adapter.r, 0, kMaxRank),
       "The rank; 8 by default for LoHa and LoKr. "
       "For OFT, the number of blocks, in place of oft_block_size.",
       adapters},
      {"adapter.target_modules", result, of_patterns(modules(adapter.target_modules, true), whole_name),
       "What to adapt. A listed name matches the end of a module's name, and an expression all of it. "
       "all-linear is never the head, experts or routers.",
       adapters},
      {"adapter.exclude_modules", result, of_patterns(modules(adapter.exclude_modules, false), whole_name),
       "Modules to leave out, matched in the same way.", adapters},
      {"adapter.layers_to_transform", result, index_set(adapter.layers_to_transform),
       "Adapt only these layers. Needs a list in target_modules.", adapters},
      {"adapter.layers_pattern", result, of_patterns(texts(adapter.layers_pattern), layers),
       "What precedes the layer's number in a module's name. Default: the first number counts.", adapters},
      {"adapter.modules_to_save", result, of_patterns(name_set(adapter.modules_to_save), saved),
       "Modules to train in full, such as lm_head.", adapters},
      {"adapter.autocast_adapter_dtype", result, boolean(adapter.autocast_adapter_dtype),
       "Keep trainable values in fp32. false keeps them in the base's 16-bit dtype."},
      {"adapter.init_from", location, path(adapter.init_from),
       "A PEFT adapter folder to start from. Its config and weights are used, and a conflict is an error.",
       adapters},
      {"adapter.rank_pattern",
       result,
       of_patterns(at_most(rank_pattern(adapter.rank_pattern), kMaxRank), name_end),
       "Other ranks for some modules. The first match wins.",
       {lora, loha, lokr}},
      {"adapter.alpha_pattern",
       result,
       of_patterns(scaling(alpha_pattern(adapter.alpha_pattern)), name_end),
       "Other alphas for some modules. The first match wins.",
       {lora, loha, lokr}},
      {"adapter.bias",
       result,
       one_of(adapter.bias, {"none", "all", adapter.type == oft ? "oft_only" : "lora_only"}),
       "Which of the base's biases to train. For OFT the last choice is oft_only.",
       {lora, oft}},
      {"adapter.lora_alpha",
       result,
       scaling(number(adapter.lora_alpha, positive)),
       "The update is scaled by lora_alpha / r.",
       {lora}},
      {"adapter.lora_dropout",
       result,
       number(adapter.lora_dropout, below_one),
       "Dropout on the adapter's input.",
       {lora}},
      {"adapter.use_rslora",
       result,
       boolean(adapter.use_rslora),
       "Scale by lora_alpha / sqrt(r) instead.",
       {lora}},
      {"adapter.use_dora",
       result,
       boolean(adapter.use_dora),
       "DoRA: also train each row's magnitude.",
       {lora}},
      {"adapter.lora_bias", result, boolean(adapter.lora_bias), "Give B a bias.", {lora}},
      {"adapter.init_lora_weights",
       result,
       lora_start(adapter),
       "With true (uniform) or gaussian, A is random and B zero. pissa starts from the weight's largest "
       "singular values, and loftq from those of its quantisation error.",
       {lora}},
      {"adapter.loftq_config.loftq_iter",
       result,
       loftq_iterations(adapter),
       "How often loftq quantises and decomposes. Default: 1.",
       {lora}},
      {"adapter.target_parameters",
       result,
       name_set(adapter.target_parameters),
       "Parameters to adapt, such as mlp.experts.gate_up_proj.",
       {lora}},
      {"adapter.trainable_token_indices",
       result,
       token_indices(adapter.trainable_token_indices),
       "Embedding rows to train. A list means the input embedding.",
       {lora}},
      {"adapter.ensure_weight_tying",
       result,
       boolean(adapter.ensure_weight_tying),
       "A tied head shares what is trained on the embedding. "
       "True by default where a tied Gemma's tables train.",
       {lora}},
      {"adapter.alpha",
       result,
       scaling(number(adapter.alpha, positive)),
       "The update is scaled by alpha / r.",
       {loha, lokr}},
      {"adapter.decompose_both",
       result,
       boolean(adapter.decompose_both),
       "Give the smaller Kronecker factor a low rank too.",
       {lokr}},
      {"adapter.decompose_factor",
       result,
       integer(adapter.decompose_factor, -1),
       "The size of the smaller factor. -1: the most even split.",
       {lokr}},
      {"adapter.oft_block_size",
       result,
       integer(adapter.oft_block_size, 0),
       "The size of each rotated block. 0 when r is given.",
       {oft}},
      {"adapter.block_share",
       result,
       boolean(adapter.block_share),
       "A module's blocks share one rotation.",
       {oft}},
      {"adapter.use_cayley_neumann",
       result,
       boolean(adapter.use_cayley_neumann),
       "Approximate the Cayley transform by a series.",
       {oft}},
      {"adapter.num_cayley_neumann_terms",
       result,
       integer(adapter.num_cayley_neumann_terms, 1, 100),
       "The length of that series.",
       {oft}},
  };
}

std::vector<Key> objective_keys(ObjectiveConfig& objective) {
  using enum ObjectiveType;
  const auto key = [](const char* name, Field field, const char* help, std::vector<ObjectiveType> types) {
    return Key{name, result, std::move(field), help, {}, std::move(types)};
  };
  const auto factor = [](Field field) { return between(std::move(field), 1e-12, 1e12); };
  return {
      key("objective.type", one_of(objective.type),
          "What to learn from: answers, preferences or labels. The other keys are TRL's.", {}),
      key("objective.beta", factor(number(objective.beta, positive)),
          "Scales log-probabilities into rewards. For ORPO, the weight of the odds ratio.",
          {dpo, orpo, simpo, kto}),
      key("objective.loss_type", loss_types(objective.loss_type),
          "DPO sums the listed losses. KTO takes kto, its default, or apo_zero_unpaired.", {dpo, kto}),
      key("objective.loss_weights", numbers(objective.loss_weights),
          "The weight of each loss type. Default: 1 each.", {dpo}),
      key("objective.label_smoothing", number(objective.label_smoothing, below_one),
          "The share of pairs that are taken to be the wrong way round, below 0.5. "
          "In DPO it is for robust, exo_pair, udpo, aot and aot_unpaired.",
          {dpo, simpo}),
      key("objective.discopop_tau", factor(number(objective.discopop_tau, positive)),
          "The temperature of the discopop loss.", {dpo}),
      key("objective.simpo_gamma", factor(number(objective.simpo_gamma, not_negative)),
          "The margin that the chosen answer's reward should lead by.", {simpo}),
      key("objective.cpo_alpha", factor(number(objective.cpo_alpha, not_negative)),
          "The weight of the chosen answer's cross-entropy. 0 is SimPO as published; TRL's default is 1.",
          {simpo}),
      key("objective.desirable_weight", factor(number(objective.desirable_weight, not_negative)),
          "The weight of examples whose label is true.", {kto}),
      key("objective.undesirable_weight", factor(number(objective.undesirable_weight, not_negative)),
          "The weight of the others.", {kto}),
      key("objective.center_rewards_coefficient",
          factor(number(objective.center_rewards_coefficient, not_negative)),
          "The weight of the squared sum of a pair's rewards, which keeps them around 0.", {reward}),
      key("objective.disable_dropout", boolean(objective.disable_dropout),
          "Train without adapter.lora_dropout, which a starting adapter may bring.",
          {dpo, orpo, simpo, kto, reward}),
      key("objective.labels", texts(objective.labels),
          "The names of the classes, in order. Default: those of the starting adapter, or else of the data.",
          {classify}),
  };
}

std::vector<Key> precision_keys(PrecisionConfig& precision) {
  LossScaleConfig& scale = precision.loss_scale;
  // Under a smaller scale, fp16 rounds whole gradients to 0. A larger one is not an fp32 number.
  const auto loss_scale = [](double& value) { return between(number(value, positive), 1e-6, kMostFp32); };
  return {
      {"precision.compute", result, one_of(precision.compute),
       "The type of matrix products. auto: bf16 on Ampere and later, fp16 on older GPUs, "
       "and the fastest native type on a CPU."},
      {"precision.loss_scale.initial", result, loss_scale(scale.initial), "The first loss scale, with fp16."},
      {"precision.loss_scale.growth_interval", result, integer(scale.growth_interval, 1),
       "The scale doubles after this many updates without overflow."},
      {"precision.loss_scale.minimum", result, loss_scale(scale.minimum),
       "An overflow at this scale stops the run."},
  };
}

std::vector<Key> data_keys(DataConfig& data) {
  return {
      {"data.train", location, sources(data.train),
       "The training data. Required for training. Sources with weights give those shares of the examples."},
      {"data.eval", location, sources_or_fraction(data.eval),
       "The evaluation data, or the share of data.train to hold out. A run keeps its share."},
      {"data.format", result, one_of(data.format),
       "The format of files whose ending does not say, .txt among them. "
       "txt is text, and md is text with one record to a file."},
      {"data.text_unit", result, one_of(data.text_unit),
       "What one record of a text file is. auto: a line, or a whole .md file. "
       "Under auto, wrapped prose is refused."},
      {"data.columns", result, text_map(data.columns),
       "Upcast's field names and the file's, such as {question: source, answer: target}."},
      {"data.ignore", result, name_set(data.ignore), "Fields to leave out on purpose."},
      {"data.chat_template", location, path(data.chat_template),
       "A Jinja file. Default: the tokenizer's template."},
      {"data.template_kwargs", result, json_object(data.template_kwargs),
       "Variables for the chat template. Unless they are quoted, yes and on are true, and no and off false."},
      {"data.train_on", result, one_of(data.train_on),
       "completion supervises answers, assistant turns and all of a plain text."},
      {"data.max_length", result, count(data.max_length, "auto"),
       "The most tokens in one example. auto: the model's context, and windows of 2048 for plain text."},
      {"data.max_target_length", result, count(data.max_target_length),
       "The same for an encoder-decoder's target. Default: max_length."},
      {"data.overlong", result, one_of(data.overlong),
       "What to do with longer examples. "
       "auto truncates, but refuses data in which most answers would lose their end."},
      {"data.shuffle", result, boolean(data.shuffle), "Shuffle each epoch. false keeps the files' order."},
  };
}

std::vector<Key> train_keys(TrainConfig& train) {
  Field batch_size = integer(train.global_batch_size, 1, 10'000'000);
  batch_size.get = [&train, get = batch_size.get] { return train.global_batch_tokens ? Json() : get(); };
  return {
      {"train.global_batch_size", result, batch_size,
       "Examples per update, over all ranks. An epoch's last batch may be short."},
      {"train.global_batch_tokens", result, count(train.global_batch_tokens),
       "In place of global_batch_size: an update takes whole examples, up to this many tokens."},
      {"train.micro_batch_tokens", neutral, count(train.micro_batch_tokens, "auto"),
       "Tokens that a rank computes on at once. It changes memory and speed only."},
      {"train.recompute", neutral, boolean_or_auto(train.recompute),
       "Recompute activations in the backward pass, to save memory."},
      {"train.offload_activations", neutral, boolean(train.offload_activations),
       "On a GPU, keep each recomputed block's input in pinned host memory. It turns recompute: auto on."},
      {"train.epochs", result, at_most(number(train.epochs, positive), 1e9),
       "Passes over the data. It may be fractional."},
      {"train.max_steps", result, count(train.max_steps), "The number of updates. It wins over epochs."},
      {"train.stop_after_steps", command, count(train.stop_after_steps),
       "Checkpoint and stop at this step. The schedule is unchanged."},
      {"train.time_limit", neutral, duration(train.time_limit),
       "Checkpoint and stop, with status 75, this long after the process started."},
      {"train.eval_strategy", neutral, one_of(train.eval_strategy),
       "epoch evaluates after each epoch, in place of eval_every."},
      {"train.eval_every", neutral, steps(train.eval_every),
       "Steps between evaluations. There is always one at the start and at the end."},
      {"train.early_stopping", neutral, count(train.early_stopping),
       "Finish after this many evaluations without improvement."},
      {"train.seed", result, integer(train.seed, 0, std::numeric_limits<int64_t>::max()),
       "Seeds the adapter's first values, the order of the data, and dropout."},
      {"train.trace", neutral, boolean(train.trace), "Write a timeline of the run to OUTPUT/trace.json."},
  };
}

std::vector<Key> optimizer_keys(OptimizerConfig& optimizer) {
  return {
      {"optimizer.name", result, one_of(optimizer.name), "adamw_8bit keeps the moments in 8 bits."},
      {"optimizer.learning_rate", result, at_least(number(optimizer.learning_rate, not_negative), kLeastFp32),
       "The peak rate. By default 1e-5 for dpo, orpo, simpo and kto, and 1e-4 for reward. adapter.type=full "
       "takes a tenth of the default."},
      {"optimizer.betas", result, betas(optimizer.betas), "The decay rates of Adam's moments."},
      {"optimizer.eps", result, between(number(optimizer.eps, positive), kLeastFp32, kMostFp32),
       "Added to Adam's denominator."},
      {"optimizer.weight_decay", result,
       between(number(optimizer.weight_decay, not_negative), kLeastFp32, kMostFp32),
       "Decoupled decay. It never applies to biases or norms."},
      {"optimizer.max_grad_norm", result, between(limit(optimizer.max_grad_norm), kLeastFp32, kMostFp32),
       "Clip gradients to this global norm. 0 or null: no clipping."},
      {"optimizer.schedule", result, one_of(optimizer.schedule),
       "The rate after warm-up, by transformers' formulas."},
      {"optimizer.warmup_steps", result, steps(optimizer.warmup_steps, not_negative),
       "Steps of linear warm-up, under every schedule."},
      {"optimizer.decay_steps", result, steps(optimizer.decay_steps, not_negative),
       "Under wsd, the last steps, in which the rate falls."},
      {"optimizer.decay_type", result, one_of(optimizer.decay_type), "Under wsd, the shape of that fall."},
      {"optimizer.min_lr_ratio", result, at_most(number(optimizer.min_lr_ratio, not_negative), 1),
       "The share of the peak rate that the schedule ends at."},
      {"optimizer.rate_multipliers", result,
       of_patterns(at_most(factors(optimizer.rate_multipliers), 1e6), PatternUse::anywhere),
       "Factors on the rate of the parameters whose names contain a match. The first match wins. LoRA+ is "
       "{lora_B: 16}."},
  };
}

std::vector<Key> generate_keys(GenerateConfig& generate) {
  return {
      {"generate.prompts", neutral, files(generate.prompts),
       "Records to answer. Default: data.eval, without its last answers."},
      {"generate.max_new_tokens", neutral, integer(generate.max_new_tokens, 1),
       "The most tokens in an answer."},
      {"generate.temperature", neutral, between(number(generate.temperature, not_negative), 1e-6, 1e6),
       "0 takes the likeliest token. Above that, tokens are sampled."},
      {"generate.top_k", neutral, integer(generate.top_k, 0),
       "Sample from this many of the likeliest tokens. 0: all."},
      {"generate.top_p", neutral, at_most(number(generate.top_p, positive), 1),
       "Sample from the likeliest tokens that make up this much probability."},
      {"generate.min_p", neutral, at_most(number(generate.min_p, not_negative), 1),
       "Leave out tokens that are less than this many times as likely as the likeliest."},
      {"generate.seed", neutral, integer(generate.seed, 0, std::numeric_limits<int64_t>::max()),
       "Seeds the sampling."},
      {"generate.batch_size", neutral, count(generate.batch_size, "auto"),
       "Prompts that a rank answers at once. It changes memory and speed only."},
      {"generate.samples", neutral, integer(generate.samples, 0),
       "During training: how many of the prompts to answer at each evaluation."},
  };
}

std::vector<Key> parallel_keys(ParallelConfig& parallel) {
  return {
      {"parallel.device", neutral, one_of(parallel.device),
       "A GPU that is present but unusable is an error."},
      {"parallel.shard_size", neutral, shard_size(parallel.shard_size),
       "The ranks that share one copy of the base. auto: a node, or more if needed."},
      {"parallel.expert_size", neutral, count(parallel.expert_size, "auto"),
       "The ranks that divide a layer's experts among them, and keep them. 1: experts are gathered like the "
       "rest. auto: the fastest that fits, within a node where possible."},
      {"parallel.shard_optimizer", neutral, boolean(parallel.shard_optimizer),
       "Split Adam's moments over the ranks too."},
      {"parallel.kernels", neutral, one_of(parallel.kernels),
       "reference uses plain LibTorch for every operation."},
      {"parallel.timeout", neutral, duration(parallel.timeout),
       "A rank that is silent for this long ends the job."},
  };
}

std::vector<Key> checkpoint_keys(CheckpointConfig& checkpoint) {
  return {
      {"checkpoint.save_strategy", neutral, one_of(checkpoint.save_strategy),
       "epoch saves after each epoch, in place of every_steps."},
      {"checkpoint.every_steps", neutral, steps(checkpoint.every_steps, positive),
       "Steps between checkpoints. There is always one at the end."},
      {"checkpoint.every", neutral, duration(checkpoint.every),
       "The longest time between checkpoints, however few steps it holds."},
      {"checkpoint.keep", neutral, count(checkpoint.keep, "all"),
       "How many of the newest to keep. The best by evaluation loss is kept besides, and the last before wsd "
       "decays."},
      {"checkpoint.result", neutral, one_of(checkpoint.result),
       "The step that the adapter, the merge and eval default to. "
       "auto: best under early stopping, else last."},
      {"checkpoint.from", command, checkpoint_choice(checkpoint.from),
       "The checkpoint to use. "
       "Default: the latest for train, and checkpoint.result for eval, merge and export."},
      {"checkpoint.allow_changes", command, texts(checkpoint.allow_changes),
       "Keys, or whole sections, that may differ on resuming although they change the result."},
      {"checkpoint.save_base", neutral, boolean_or_auto(checkpoint.save_base),
       "Save the base in OUTPUT/base. auto: when loading changed its bits. "
       "true makes the run self-contained."},
  };
}

std::vector<Key> merge_keys(MergeConfig& merge) {
  std::vector<std::string> dtypes = words_of<Storage>();
  dtypes.front() = "source";
  return {
      {"merge.after_training", neutral, boolean(merge.after_training),
       "Merge when training has finished. True by default for adapter.type=full."},
      {"merge.output", neutral, path(merge.output), "The merged model's folder. Default: OUTPUT/merged."},
      {"merge.overwrite", command, boolean(merge.overwrite),
       "Replace a merge in that folder that is up to date, or is of another run."},
      {"merge.dtype", neutral, one_of(merge.dtype, dtypes),
       "How the result is stored. source: as the base is on disk."},
      {"merge.base", neutral, one_of(merge.base),
       "Merge into the bits that were trained against, or into the weights before loading quantised them."},
      {"merge.rounding", neutral, one_of(merge.rounding), "How sums are rounded to that type."},
  };
}

std::vector<Key> report_keys(ReportConfig& report) {
  return {
      {"report.to", neutral, trackers(report.to),
       "Trackers to send the metrics to. TensorBoard and metrics.jsonl are always written."},
      {"report.project", neutral, optional_text(report.project),
       "W&B's project, and MLflow's experiment. Default: as the tracker's environment variables say."},
      {"report.run_name", neutral, optional_text(report.run_name),
       "The run's name there. Default: that of the output folder."},
  };
}

}  // namespace

bool Key::applies_to(const Config& config) const {
  const auto allows = [](const auto& types, auto type) {
    return types.empty() || std::ranges::find(types, type) != types.end();
  };
  return allows(only_for, config.adapter.type) && allows(objectives, config.objective.type);
}

std::string Key::type_names() const {
  std::string names;
  const auto add = [&](auto type) { names.append(names.empty() ? "" : ", ").append(choice_name(type)); };
  std::ranges::for_each(only_for, add);
  std::ranges::for_each(objectives, add);
  return names;
}

bool lies_under(std::string_view name, std::string_view section) {
  return name.starts_with(section) && (name.size() == section.size() || name[section.size()] == '.');
}

std::vector<Key> schema(Config& config) {
  std::vector<Key> keys = {
      {"output", neutral, fields::path(config.output),
       "The run's folder. Default: runs/NAME under the working directory, "
       "where NAME is the config file's stem, or run."},
      {"cache_dir", neutral, fields::path(config.cache_dir),
       "Where token stores are kept. Default: $UPCAST_CACHE, or else upcast in the user's cache folder; "
       "there only the user can read them."},
      {"sweep", command, fields::sweep(),
       "Every combination of the values is one run, in OUTPUT/NAME. They train together, on one base."},
  };
  for (const auto& section :
       {model_keys(config.model), adapter_keys(config.adapter), objective_keys(config.objective),
        precision_keys(config.precision), data_keys(config.data), train_keys(config.train),
        optimizer_keys(config.optimizer), generate_keys(config.generate), parallel_keys(config.parallel),
        checkpoint_keys(config.checkpoint), report_keys(config.report), merge_keys(config.merge)}) {
    keys.insert(keys.end(), section.begin(), section.end());
  }
  keys.push_back({"export.output", neutral, fields::path(config.export_adapter.output),
                  "The adapter's folder. Default: OUTPUT/adapter."});
  return keys;
}

const Key* find_key(const std::vector<Key>& keys, std::string_view name) {
  const auto found = std::ranges::find(keys, name, &Key::name);
  return found == keys.end() ? nullptr : &*found;
}

}  // namespace upcast
