// The program's entry: reads the command line, and turns a failure on any rank into the job's exit status.
#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <span>

#include "dist/job.h"
#include "dist/together.h"
#include "src/cli/commands.h"
#include "src/config/reference.h"
#include "src/data/python.h"
#include "src/run/upload.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"
#include "src/support/signals.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

struct Command {
  std::string_view name;
  int (*run)(dist::Job&, const Arguments&);
  std::string_view summary;
};

constexpr std::array kCommands = {
    Command{"train", train_command, "Fine-tune, or resume if the output holds a checkpoint"},
    Command{"eval", eval_command, "Print the loss on data.eval, as JSON"},
    Command{"generate", generate_command,
            "Answer generate.prompts or data.eval as JSON, or chat on a terminal"},
    Command{"merge", merge_command, "Write base + adapter as a Hugging Face folder"},
    Command{"export", export_command, "Write a checkpoint's adapter as a PEFT folder"},
    Command{"prepare", prepare_command, "Fetch the model, build the token store and show what it holds"},
    Command{"plan", plan_command, "Estimate memory and traffic, without the model's weights"},
    Command{"inspect", inspect_command, "Describe and verify a run, checkpoint, adapter or model folder"},
    Command{"compare", compare_command, "Show what differs between runs, how each did, and which is best"},
    Command{"doctor", doctor_command, "Check each rank's device, libraries and collectives"},
    Command{"init", init_command, "Write a starter config for model.path and data.train"},
    Command{"config", config_command, "Check a config, and print all its settings as JSON"},
};

// Commands that a module of the Python package carries out. It reads the arguments, and gives the help.
struct PythonCommand {
  std::string_view name;
  std::string_view module;
  std::string_view summary;
};

constexpr std::array kPythonCommands = {
    PythonCommand{"import", "upcast.importing", "Translate a config of Axolotl, LLaMA-Factory or TRL"},
    PythonCommand{"push", "upcast.pushing", "Upload an adapter or a merged model to the Hub"},
};

constexpr std::string_view kPlanOptions = R"(
Options of plan, to describe other hardware than this:
  --gpu-memory GIB    Memory of each GPU
  --capability N      Its compute capability, such as 75; 90 by default
  --ranks N           GPUs in all
  --ranks-per-node N  8 by default
For the estimate of time, what one rank achieves (by default an H100's 400, 350 and 40):
  --tflops N          In its products
  --link-speed N      In GB/s, to the other ranks of its node
  --network-speed N   In GB/s, to other nodes
)";

constexpr std::string_view kCompareHelp = R"(Usage: upcast compare RUN_DIR... [--output FILE]

Prints a table of the settings that differ and of how each run did, with the best marked, and writes a page
with their curves. A folder that holds runs, such as a sweep's output, stands for those runs.

  --output FILE  Where the page goes. Default: compare.html, in the folder that holds the runs if only
                 that is given, and otherwise in the working directory
)";

std::string usage() {
  std::string text =
      "Usage: [mpirun -np N] upcast COMMAND [CONFIG.yaml | RUN_DIR] [key=value ...]\n\nCommands:\n";
  const auto add = [&](const auto& command) {
    text += fmt::format("  {:<9}{}\n", command.name, command.summary);
  };
  std::ranges::for_each(kCommands, add);
  std::ranges::for_each(kPythonCommands, add);
  return text + "\n`upcast COMMAND --help` lists every key. `upcast --version` prints the version.\n";
}

const Command& find_command(const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    if (command.name == name) return command;
    names.emplace_back(command.name);
  }
  for (const PythonCommand& command : kPythonCommands) names.emplace_back(command.name);
  throw InputError("'{}' is not a command.{}\n\n{}", name, did_you_mean(name, names), usage());
}

Arguments parse_arguments(const Command& command, std::span<const std::string> words) {
  Arguments arguments;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const size_t equals = word.find('=');
    if (word.starts_with("-")) {
      const std::string name = word.substr(0, equals);
      if (command.name != "plan" || !name.starts_with("--") ||
          kPlanOptions.find("  " + name + " ") == std::string::npos) {
        throw InputError(
            "`upcast {}` has no option {}. Settings are written key=value, such as train.epochs=2; "
            "`upcast {} --help` lists them",
            command.name, name, command.name);
      }
      if (equals == std::string::npos && i + 1 == words.size()) throw InputError("{} needs a value", name);
      arguments.options[name.substr(2)] = equals == std::string::npos ? words[++i] : word.substr(equals + 1);
    } else if (equals != std::string::npos &&
               (!arguments.target.empty() || !std::filesystem::exists(word.substr(0, NAME_MAX)))) {
      arguments.overrides.push_back(word);
    } else if (arguments.target.empty()) {
      arguments.target = word;
    } else {
      throw InputError(
          "'{}' follows '{}', but only one config or folder can be given. Settings are written key=value",
          word, arguments.target);
    }
  }
  return arguments;
}

// Every word but the option is a folder, whatever its name contains.
Arguments parse_compare_arguments(std::span<const std::string> words) {
  constexpr std::string_view kOutput = "--output";
  Arguments arguments;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with("-")) {
      arguments.folders.push_back(word);
      continue;
    }
    const std::string name = word.substr(0, word.find('='));
    if (name != kOutput) throw InputError("`upcast compare` has no option {}.\n\n{}", name, kCompareHelp);
    std::string& value = arguments.options["output"];
    value = word != name ? word.substr(name.size() + 1) : i + 1 < words.size() ? words[++i] : "";
    if (value.empty()) throw InputError("{} needs a value", name);
  }
  return arguments;
}

int dispatch(dist::Job& job, const std::vector<std::string>& words) {
  const auto say = [&](const std::string& text) {
    if (job.rank() == 0) fmt::print("{}", text);
    return kExitFinished;
  };
  const auto asks_for_help = [](const std::string& word) { return word == "--help" || word == "-h"; };
  if (words.empty()) throw InputError("no command was given.\n\n{}", usage());
  if (words[0] == "--version" || words[0] == "-V") return say("upcast " UPCAST_VERSION "\n");
  if (words[0] == "help" || asks_for_help(words[0])) return say(usage());

  const Command& command = find_command(words[0]);
  if (command.name == "compare") {
    if (std::ranges::any_of(words, asks_for_help)) return say(std::string(kCompareHelp));
    return command.run(job, parse_compare_arguments(std::span(words).subspan(1)));
  }
  if (std::ranges::any_of(words, asks_for_help)) {
    return say(fmt::format(
        "Usage: [mpirun -np N] upcast {} [CONFIG.yaml | RUN_DIR] [key=value ...]\n\n{}.\n{}\n{}",
        command.name, command.summary, command.name == "plan" ? kPlanOptions : "", config_help()));
  }
  return command.run(job, parse_arguments(command, std::span(words).subspan(1)));
}

void run_job(const std::vector<std::string>& words) {
  for (const PythonCommand& command : kPythonCommands) {
    if (!words.empty() && words[0] == command.name)
      become_python(command.module, std::span(words).subspan(1));
  }
  const std::string_view remedy = !words.empty() && words[0] == "generate"
                                      ? "Try a lower generate.batch_size or generate.max_new_tokens, "
                                        "parallel.shard_size=all or a narrower model.storage"
                                      : "Try train.recompute=true, a lower train.micro_batch_tokens, more "
                                        "ranks or a narrower model.storage; "
                                        "`upcast plan` shows what takes the memory";
  if (!words.empty() && (words[0] == "train" || words[0] == "merge" || words[0] == "prepare"))
    catch_stop_signals();
  dist::Job job;
  set_log_rank(job.rank());
  const auto fail = [&](int status, std::string_view message) { job.fail(status, printable(message)); };
  try {
    const int status = asks_about_upload(words) ? describe_upload(words) : dispatch(job, words);
    if (std::fflush(stdout) != 0) throw SystemError("cannot write to standard output");
    job.finish(status);
  } catch (const InputError& error) {
    fail(kExitBadInput, error.what());
  } catch (const NumericalError& error) {
    fail(kExitNumerical, error.what());
  } catch (const StoppedError& error) {
    fail(kExitRunAgain, error.what());
  } catch (const dist::BadAlloc& error) {
    fail(kExitFailure, fmt::format("out of memory: {}\n{}", error.what(), remedy));
  } catch (const std::bad_alloc&) {
    fail(kExitFailure, fmt::format("out of memory. {}", remedy));
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    const bool out_of_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
                               message.find("can't allocate memory") != std::string::npos;
    fail(kExitFailure, out_of_memory ? fmt::format("out of memory: {}\n{}", message, remedy) : message);
  } catch (const std::exception& error) {
    fail(kExitFailure, error.what());
  }
}

}  // namespace
}  // namespace upcast

int main(int argc, char** argv) {
  try {
    upcast::run_job({argv + 1, argv + argc});
    return upcast::kExitFinished;
  } catch (const std::exception& error) {  // before there was a job to end
    std::fprintf(stderr, "error: %s\n", upcast::printable(error.what()).c_str());
    return upcast::kExitFailure;
  }
}
