#include "src/cli/command_list.h"

#include <algorithm>

namespace upcast {
namespace {

Command init() {
  return {
      .name = "init",
      .summary = "Write a starter config for model.path and data.train",
      .run = init_command,
      .operands = "[NEW.yaml] model.path=MODEL data.train=FILE [key=value ...]",
      .details =
          "The config has your settings, and the other usual keys as comments. Beside it goes "
          "upcast.schema.json, with which editors complete and check it. Without a file name, the config is "
          "printed.",
      .examples =
          {{"upcast init my.yaml model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chat.jsonl",
            "Write my.yaml"}},
      .keys = {"model.path", "data.train", "data.eval", "objective.type", "output"}};
}

Command prepare() {
  return {.name = "prepare",
          .summary = "Fetch the model, build the token store and show what it holds",
          .run = prepare_command,
          .details = "It refuses what `train` would, so run it before a job is queued. It needs no GPU.",
          .examples = {{"upcast prepare job.yaml", "See which tokens are supervised"},
                       {"upcast prepare job.yaml data.max_length=512 data.overlong=drop",
                        "See what a shorter limit leaves"}},
          .keys = {"data.train", "data.eval", "data.columns", "data.ignore", "data.text_unit",
                   "data.chat_template", "data.train_on", "data.max_length", "data.overlong", "cache_dir"}};
}

Command plan() {
  return {
      .name = "plan",
      .summary = "Estimate memory, traffic and time, without the model's weights",
      .run = plan_command,
      .operands = "[CONFIG.yaml | RUN_DIR] [OPTION ...] [key=value ...]",
      .details = "It plans for this machine, unless the options describe other hardware.",
      .examples = {{"upcast plan job.yaml --gpu-memory 80 --ranks 16", "On two nodes of eight 80 GiB GPUs"},
                   {"upcast plan job.yaml --gpu-memory 24 model.storage=nf4",
                    "On one small GPU, with a 4-bit base"}},
      .options = {{"gpu-memory", "GIB", "The memory of each GPU."},
                  {"capability", "N", "Its compute capability, such as 75. Default: 90."},
                  {"ranks", "N", "GPUs in all."},
                  {"ranks-per-node", "N", "Default: 8."},
                  {"tflops", "N", "What a rank achieves in its products. Default: an H100's 400."},
                  {"link-speed", "N", "Its GB/s to the other ranks of its node. Default: 350."},
                  {"network-speed", "N", "Its GB/s to other nodes. Default: 40."}},
      .keys = {"model.storage", "adapter.type", "data.max_length", "train.global_batch_size",
               "train.micro_batch_tokens", "train.recompute", "parallel.shard_size", "parallel.expert_size",
               "parallel.shard_optimizer"}};
}

Command train() {
  return {
      .name = "train",
      .summary = "Fine-tune, or resume if the output holds a checkpoint",
      .run = train_command,
      .uses_ranks = true,
      .details = "The output gets checkpoints, a PEFT adapter and report.html, which says how the run went.",
      .examples = {{"upcast train job.yaml train.epochs=3 optimizer.learning_rate=1e-4",
                    "Train, with two settings in place of the file's"},
                   {"mpirun -np 2 upcast train runs/job", "Resume a stopped run, on any number of ranks"}},
      .keys = {"model.path",
               "data.train",
               "data.eval",
               "output",
               "objective.type",
               "adapter.type",
               "adapter.r",
               "adapter.lora_alpha",
               "model.storage",
               "data.max_length",
               "train.global_batch_size",
               "train.global_batch_tokens",
               "train.epochs",
               "train.max_steps",
               "train.eval_every",
               "optimizer.learning_rate",
               "optimizer.schedule",
               "checkpoint.every_steps",
               "merge.after_training",
               "report.to"}};
}

Command eval() {
  return {
      .name = "eval",
      .summary = "Print the loss on data.eval, as JSON",
      .run = eval_command,
      .uses_ranks = true,
      .details = "It scores the run's result or, if nothing has been trained, adapter.init_from or the base.",
      .examples = {{"upcast eval runs/job", "Score the result"},
                   {"upcast eval runs/job checkpoint.from=best data.eval=test.jsonl",
                    "Score the best step on other data"}},
      .keys = {"data.eval", "checkpoint.from", "adapter.init_from", "model.path", "data.columns",
               "train.micro_batch_tokens"}};
}

Command generate() {
  return {
      .name = "generate",
      .summary = "Answer generate.prompts or data.eval as JSON, or chat on a terminal",
      .run = generate_command,
      .uses_ranks = true,
      .details = "It takes its adapter as `eval` does, and prints one line for each prompt, in their order.",
      .examples = {{"upcast generate runs/job generate.prompts=new.jsonl generate.max_new_tokens=20",
                    "Give short answers to a file of prompts"}},
      .keys = {"generate.prompts", "generate.max_new_tokens", "generate.temperature", "generate.top_k",
               "generate.top_p", "generate.min_p", "generate.seed", "generate.batch_size", "checkpoint.from",
               "adapter.init_from"}};
}

Command merge() {
  return {.name = "merge",
          .summary = "Write base + adapter as a Hugging Face folder",
          .run = merge_command,
          .uses_ranks = true,
          .details = "With data.eval, it checks that the merged model keeps what the adapter gained.",
          .examples = {{"upcast merge runs/job", "Write runs/job/merged, in the base's own format"},
                       {"upcast merge runs/job checkpoint.from=best merge.dtype=bf16 merge.output=best-model",
                        "Write the best step elsewhere, in bf16"}},
          .keys = {"merge.output", "merge.dtype", "merge.overwrite", "merge.base", "merge.rounding",
                   "checkpoint.from", "adapter.init_from"}};
}

Command export_adapter() {
  return {.name = "export",
          .summary = "Write a checkpoint's adapter as a PEFT folder",
          .run = export_command,
          .details = "`train` has already written the result. This is for another step, or another place.",
          .examples = {{"upcast export runs/job checkpoint.from=best export.output=best-adapter",
                        "Write the best step's adapter to a folder of its own"}},
          .keys = {"export.output", "checkpoint.from"}};
}

Command compare() {
  return {
      .name = "compare",
      .summary = "Show what differs between runs, how each did, and which is best",
      .run = compare_command,
      .operands = "RUN_DIR... [--output FILE]",
      .takes_folders = true,
      .details =
          "It prints a table, and writes a page with the curves. A folder that holds runs, such as a "
          "sweep's output, stands for those runs.",
      .examples = {{"upcast compare runs", "Compare all the runs in a folder"},
                   {"upcast compare runs/job runs/other --output both.html", "Compare two"}},
      .options = {{"output", "FILE",
                   "Where the page goes. Default: compare.html, in the folder that holds the runs if only "
                   "that is given, and otherwise in the working directory."}}};
}

Command inspect() {
  return {.name = "inspect",
          .summary = "Describe and verify a run, checkpoint, adapter or model folder",
          .run = inspect_command,
          .operands = "FOLDER | CONFIG.yaml [key=value ...]",
          .details = "Its status is 2 if it finds a fault.",
          .examples = {{"upcast inspect runs/job", "Check a run's checkpoints and outputs"},
                       {"upcast inspect runs/job/adapter", "Describe an adapter"}},
          .keys = {"checkpoint.from"}};
}

Command config() {
  return {.name = "config",
          .summary = "Check a config, and print all its settings as JSON",
          .run = config_command,
          .operands = "[CONFIG.yaml | RUN_DIR] [key=value ...] | --schema",
          .details = "It opens neither the model nor the data.",
          .examples = {{"upcast config job.yaml adapter.r=8", "See what a run would take"},
                       {"upcast config --schema > upcast.schema.json", "Write the schema for an editor"}},
          .options = {{"schema", "", "Print the JSON Schema of a config."}},
          .lists_every_key = true};
}

Command doctor() {
  return {.name = "doctor",
          .summary = "Check each rank's device, libraries and collectives",
          .run = doctor_command,
          .uses_ranks = true,
          .details = "Start it as you would start the training. It needs no model.",
          .examples = {{"mpirun -np 2 upcast doctor", "Check two ranks"}},
          .keys = {"parallel.device", "parallel.kernels", "parallel.timeout", "precision.compute"}};
}

}  // namespace

const std::vector<Command>& commands() {
  static const std::vector<Command> all = {init(),
                                           {.name = "import",
                                            .summary = "Translate a config of Axolotl, LLaMA-Factory or TRL",
                                            .python_module = "upcast.importing"},
                                           prepare(),
                                           plan(),
                                           train(),
                                           eval(),
                                           generate(),
                                           merge(),
                                           export_adapter(),
                                           {.name = "push",
                                            .summary = "Upload an adapter or a merged model to the Hub",
                                            .python_module = "upcast.pushing"},
                                           compare(),
                                           inspect(),
                                           config(),
                                           doctor()};
  return all;
}

const Command* find_command(std::string_view name) {
  const auto found = std::ranges::find(commands(), name, &Command::name);
  return found == commands().end() ? nullptr : &*found;
}

}  // namespace upcast
