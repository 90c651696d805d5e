// The settings of a run, as typed values. docs/config.md describes each key. Paths are absolute.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace upcast {

// How YAML spells the values of an enum, in their order.
template <class Enum>
inline constexpr auto kWords = nullptr;

// clang-format off
enum class Storage { automatic, fp32, bf16, fp16, fp8_e4m3, fp8_e5m2, nf4 };
template <> inline constexpr auto kWords<Storage> =
    std::array{"auto", "fp32", "bf16", "fp16", "fp8_e4m3", "fp8_e5m2", "nf4"};
enum class UntrainedRows { repair, error, keep };
template <> inline constexpr auto kWords<UntrainedRows> = std::array{"repair", "error", "keep"};
enum class AdapterType { lora, loha, lokr, oft, full };
template <> inline constexpr auto kWords<AdapterType> = std::array{"lora", "loha", "lokr", "oft", "full"};
enum class TrainedBias { none, all, adapted_only };  // the last is PEFT's lora_only or oft_only
template <> inline constexpr auto kWords<TrainedBias> = std::array{"none", "all", "lora_only"};
enum class LoraInit { uniform, gaussian, pissa, loftq };  // the first is PEFT's true
template <> inline constexpr auto kWords<LoraInit> = std::array{"true", "gaussian", "pissa", "loftq"};
enum class ObjectiveType { sft, dpo, orpo, simpo, kto, reward, classify };
template <> inline constexpr auto kWords<ObjectiveType> =
    std::array{"sft", "dpo", "orpo", "simpo", "kto", "reward", "classify"};
enum class LossType {                                // DPO's, and from `kto` on KTO's
  sigmoid, hinge, ipo, exo_pair, nca_pair, robust, bco_pair, sppo_hard, aot, aot_unpaired, apo_zero, apo_down,
  discopop, sft, sigmoid_norm, udpo, kto, apo_zero_unpaired };
template <> inline constexpr auto kWords<LossType> = std::array{
    "sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired",
    "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo", "kto", "apo_zero_unpaired"};
enum class ComputeChoice { automatic, fp32, bf16, fp16, fp8 };
template <> inline constexpr auto kWords<ComputeChoice> = std::array{"auto", "fp32", "bf16", "fp16", "fp8"};
enum class TrainOn { completion, all };
template <> inline constexpr auto kWords<TrainOn> = std::array{"completion", "all"};
enum class Overlong { automatic, truncate, drop, error };
template <> inline constexpr auto kWords<Overlong> = std::array{"auto", "truncate", "drop", "error"};
enum class TextUnit { automatic, line, paragraph, file };
template <> inline constexpr auto kWords<TextUnit> = std::array{"auto", "line", "paragraph", "file"};
enum class DataFormat { automatic, jsonl, json, csv, tsv, parquet, text, txt, md };
template <> inline constexpr auto kWords<DataFormat> =
    std::array{"auto", "jsonl", "json", "csv", "tsv", "parquet", "text", "txt", "md"};
enum class OptimizerName { adamw, adamw_8bit };
template <> inline constexpr auto kWords<OptimizerName> = std::array{"adamw", "adamw_8bit"};
enum class Schedule { cosine, linear, constant, wsd };
template <> inline constexpr auto kWords<Schedule> = std::array{"cosine", "linear", "constant", "wsd"};
enum class DecayType { cosine, linear, one_minus_sqrt };
template <> inline constexpr auto kWords<DecayType> = std::array{"cosine", "linear", "1-sqrt"};
enum class Strategy { steps, epoch };
template <> inline constexpr auto kWords<Strategy> = std::array{"steps", "epoch"};
enum class DeviceChoice { automatic, cpu, cuda };
template <> inline constexpr auto kWords<DeviceChoice> = std::array{"auto", "cpu", "cuda"};
enum class KernelChoice { tuned, reference };
template <> inline constexpr auto kWords<KernelChoice> = std::array{"tuned", "reference"};
enum class RunResult { automatic, last, best };
template <> inline constexpr auto kWords<RunResult> = std::array{"auto", "last", "best"};
enum class MergeBase { trained, original };
template <> inline constexpr auto kWords<MergeBase> = std::array{"trained", "original"};
enum class MergeRounding { automatic, nearest, stochastic };
template <> inline constexpr auto kWords<MergeRounding> = std::array{"auto", "nearest", "stochastic"};
enum class Tracker { wandb, mlflow };
template <> inline constexpr auto kWords<Tracker> = std::array{"wandb", "mlflow"};
// clang-format on

template <class Enum>
constexpr std::string_view choice_name(Enum value) {
  return kWords<Enum>.at(static_cast<size_t>(value));
}

// A token to add. If `like` is not empty, its embedding and head rows start as the mean of that text's rows.
struct NewToken {
  std::string token;
  std::string like;
};

struct ModelConfig {
  std::string path;  // an absolute path, or else a Hub id; empty if not given (see require_key)
  std::string revision = "main";
  std::string tokenizer;  // likewise; empty: that of `path`
  Storage storage = Storage::automatic;
  std::vector<NewToken> new_tokens;
  std::vector<NewToken> special_tokens;
  std::string eos_token;  // empty: the tokenizer's
  std::string pad_token;
  UntrainedRows untrained_rows = UntrainedRows::repair;
};

// PEFT's target_modules or exclude_modules. At most one of the three is set.
struct ModuleSelector {
  bool all_linear = false;
  std::optional<std::string> regex;  // matches a whole name
  std::vector<std::string> names;    // each matches a whole name, or a suffix after a dot
};

// PEFT's trainable_token_indices. At most one of the two is set.
struct TokenIndices {
  std::vector<int64_t> input_embedding;                                 // given as a list
  std::vector<std::pair<std::string, std::vector<int64_t>>> by_module;  // given as a map
};

// Fields that do not apply to `type` keep the defaults below.
struct AdapterConfig {
  AdapterType type = AdapterType::lora;
  int64_t r = 16;  // LoHa and LoKr: 8. OFT: the number of blocks, or 0 when oft_block_size is used
  ModuleSelector target_modules = {.all_linear = true};
  ModuleSelector exclude_modules;
  std::vector<int64_t> layers_to_transform;  // empty: all
  std::vector<std::string> layers_pattern;
  std::vector<std::string> modules_to_save;
  std::vector<std::pair<std::string, int64_t>> rank_pattern;  // the first match wins
  std::vector<std::pair<std::string, double>> alpha_pattern;
  TrainedBias bias = TrainedBias::none;  // LoRA and OFT
  bool autocast_adapter_dtype = true;
  std::optional<std::filesystem::path> init_from;

  // LoRA
  double lora_alpha = 32;
  double lora_dropout = 0;
  bool use_rslora = false;
  bool use_dora = false;
  bool lora_bias = false;
  LoraInit init_lora_weights = LoraInit::uniform;
  int64_t pissa_niter = 0;  // of "pissa_niter_N". 0: an exact SVD
  int64_t loftq_iter = 1;
  std::vector<std::string> target_parameters;
  TokenIndices trainable_token_indices;
  bool ensure_weight_tying = false;

  // LoHa and LoKr
  double alpha = 8;
  bool decompose_both = false;
  int64_t decompose_factor = -1;

  // OFT
  int64_t oft_block_size = 32;  // 0 when r is used
  bool block_share = false;
  bool use_cayley_neumann = true;
  int64_t num_cayley_neumann_terms = 5;
};

// Fields that do not apply to `type` keep the defaults below.
struct ObjectiveConfig {
  ObjectiveType type = ObjectiveType::sft;
  double beta = 0.1;
  std::vector<LossType> loss_type = {LossType::sigmoid};  // KTO: one, which is `kto` by default
  std::vector<double> loss_weights;                       // empty: all 1
  double label_smoothing = 0;
  double discopop_tau = 0.05;
  double simpo_gamma = 0.5;
  double cpo_alpha = 0;
  double desirable_weight = 1;
  double undesirable_weight = 1;
  double center_rewards_coefficient = 0;
  bool disable_dropout = true;
  std::vector<std::string> labels;  // empty: those of the starting adapter, or else of the data

  // Whether a score head takes the place of the language-model head.
  bool scores() const { return type == ObjectiveType::reward || type == ObjectiveType::classify; }
};

struct LossScaleConfig {
  double initial = 65536;
  int64_t growth_interval = 2000;
  double minimum = 1;
};

struct PrecisionConfig {
  ComputeChoice compute = ComputeChoice::automatic;
  LossScaleConfig loss_scale;
};

// Files that are read and tokenised together. A list of files without any settings is one source, unnamed.
struct DataSource {
  std::vector<std::string> files;  // absolute paths or globs, not expanded; hf:// addresses are kept as given
  std::string name;
  std::map<std::string, std::string> columns;  // in place of data.columns, unless it is empty
  std::vector<std::string> ignore;             // besides data.ignore
  std::optional<double> weight;
  std::optional<int64_t> limit;  // the most records to read
};

// data.eval. At most one of the two is set.
struct EvalData {
  std::vector<DataSource> sources;
  std::optional<double> fraction;  // of each source of data.train, to hold out
};

struct DataConfig {
  // Under `max_length: auto`, the length of a plain text's windows.
  static constexpr int64_t kUsualLength = 2048;

  std::vector<DataSource> train;
  EvalData eval;
  DataFormat format = DataFormat::automatic;
  TextUnit text_unit = TextUnit::automatic;
  std::map<std::string, std::string> columns;  // from Upcast's field name to the file's column name
  std::vector<std::string> ignore;
  std::optional<std::filesystem::path> chat_template;
  std::string template_kwargs = "{}";  // a JSON object, as text
  TrainOn train_on = TrainOn::completion;
  std::optional<int64_t> max_length;         // unset: auto
  std::optional<int64_t> max_target_length;  // unset: max_length
  Overlong overlong = Overlong::automatic;
  bool shuffle = true;
};

struct TrainConfig {
  int64_t global_batch_size = 16;  // unused if the next is set
  std::optional<int64_t> global_batch_tokens;
  std::optional<int64_t> micro_batch_tokens;  // unset: auto
  std::optional<bool> recompute;              // unset: auto
  bool offload_activations = false;
  double epochs = 1;  // may be fractional: steps = ceil(epochs * steps per epoch)
  std::optional<int64_t> max_steps;
  std::optional<int64_t> stop_after_steps;
  std::optional<std::chrono::milliseconds> time_limit;
  Strategy eval_strategy = Strategy::steps;
  std::optional<double> eval_every;  // below 1, a fraction of all steps; otherwise whole
  std::optional<int64_t> early_stopping;
  int64_t seed = 0;
  bool trace = false;
};

struct OptimizerConfig {
  OptimizerName name = OptimizerName::adamw;
  double learning_rate = 2e-4;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0: no clipping
  Schedule schedule = Schedule::cosine;
  double warmup_steps = 0;   // below 1, a fraction; otherwise whole
  double decay_steps = 0.1;  // likewise
  DecayType decay_type = DecayType::cosine;
  double min_lr_ratio = 0;
  std::vector<std::pair<std::string, double>> rate_multipliers;
};

struct GenerateConfig {
  std::vector<std::string> prompts;  // as DataSource::files. Empty: data.eval
  int64_t max_new_tokens = 256;
  double temperature = 0;  // 0: greedy
  int64_t top_k = 0;       // 0: all
  double top_p = 1;
  double min_p = 0;
  int64_t seed = 0;
  std::optional<int64_t> batch_size;  // unset: auto
  int64_t samples = 0;
};

struct ShardSize {
  enum class Kind { automatic, node, all, fixed };
  Kind kind = Kind::automatic;
  int64_t ranks = 0;  // when fixed
};

struct ParallelConfig {
  DeviceChoice device = DeviceChoice::automatic;
  ShardSize shard_size;
  std::optional<int64_t> expert_size;  // unset: auto
  bool shard_optimizer = false;
  KernelChoice kernels = KernelChoice::tuned;
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

struct CheckpointChoice {
  enum class Kind { unset, latest, best, step, path };
  Kind kind = Kind::unset;
  int64_t step = 0;
  std::filesystem::path path;
};

struct CheckpointConfig {
  Strategy save_strategy = Strategy::steps;
  double every_steps = 200;  // below 1, a fraction of all steps; otherwise whole
  std::chrono::milliseconds every = std::chrono::minutes(30);
  std::optional<int64_t> keep = 3;  // unset: all
  RunResult result = RunResult::automatic;
  CheckpointChoice from;
  std::vector<std::string> allow_changes;
  std::optional<bool> save_base;  // unset: auto
};

struct MergeConfig {
  bool after_training = false;
  std::filesystem::path output;  // resolved: OUTPUT/merged by default
  bool overwrite = false;
  Storage dtype = Storage::automatic;  // automatic: source
  MergeBase base = MergeBase::trained;
  MergeRounding rounding = MergeRounding::automatic;
};

struct ExportConfig {
  std::filesystem::path output;  // resolved: OUTPUT/adapter by default
};

struct ReportConfig {
  std::vector<Tracker> to;
  std::string project;   // empty: the tracker's own default
  std::string run_name;  // empty: that of the output
};

struct Config {
  std::filesystem::path output;
  std::filesystem::path cache_dir;  // resolved
  ModelConfig model;
  AdapterConfig adapter;
  ObjectiveConfig objective;
  PrecisionConfig precision;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  GenerateConfig generate;
  ParallelConfig parallel;
  CheckpointConfig checkpoint;
  MergeConfig merge;
  ExportConfig export_adapter;
  ReportConfig report;
  // Of a sweep: a config for each combination of its values, whose output is a folder in this one's. The
  // other settings here are then the first member's.
  std::vector<Config> members;

  // The dotted keys that the user set, each with where: "lora.yaml:12" or "command line". Values from a run
  // folder's own config.yaml are not among them.
  std::map<std::string, std::string> set_at;
  // Every key that the file or the command line names, those of a run's config.yaml and nulls included.
  std::set<std::string> named;

  bool evaluates() const { return data.eval.fraction || !data.eval.sources.empty(); }
  bool on_command_line(const std::string& key) const;
};

// `target` is a YAML file, a run (its folder or its config.yaml; `output` is then that folder, wherever it
// has moved) or empty. Each override is "dotted.key=YAML". Throws one InputError that lists every problem.
Config load_config(const std::string& target, const std::vector<std::string>& overrides);

// Throws InputError if `key` has no value. model.path and data.train are required in this way, by the
// commands that need them, because a checkpoint can supply the first and only some commands read the second.
void require_key(const Config& config, std::string_view key);

// Whether `folder` holds a config.yaml that spells out every key, as a run's does.
bool has_run_config(const std::filesystem::path& folder);

// Where cache_dir lies when it is not set.
std::filesystem::path default_cache_dir(const std::filesystem::path& output);

// The resolved config, without the keys that apply to one command only (KeyRole::command). Loading it gives
// the same settings, from any working directory.
std::string config_yaml(const Config& config);

}  // namespace upcast
