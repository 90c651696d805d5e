// The program's entry: reads the command line, and turns a failure on any rank into the job's exit status.
#include <c10/util/Exception.h>

#include <algorithm>
#include <span>

#include "dist/job.h"
#include "dist/together.h"
#include "src/cli/arguments.h"
#include "src/cli/help.h"
#include "src/data/python.h"
#include "src/run/upload.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"
#include "src/support/signals.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

bool is_help_option(const std::string& word) {
  return word == "--help" || word == "-h";
}

// `upcast help COMMAND` as `upcast COMMAND --help`.
std::vector<std::string> with_command_first(std::vector<std::string> words) {
  const auto asks_for_help = [](const std::string& word) { return word == "help" || is_help_option(word); };
  if (words.empty() || !asks_for_help(words[0])) return words;
  if (words.size() == 1 || asks_for_help(words[1])) return {"--help"};
  return {words[1], "--help"};
}

int dispatch(dist::Job& job, const std::vector<std::string>& words) {
  const auto say = [&](const std::string& text) {
    if (job.rank() == 0) fmt::print("{}", text);
    return kExitFinished;
  };
  if (words.empty()) throw InputError("no command was given.\n\n{}", program_help());
  if (words[0] == "--version" || words[0] == "-V") return say("upcast " UPCAST_VERSION "\n");
  if (is_help_option(words[0])) return say(program_help());

  const Command* command = find_command(words[0]);
  if (command == nullptr) {
    std::vector<std::string> names;
    std::ranges::transform(commands(), std::back_inserter(names), &Command::name);
    throw InputError("'{}' is not a command.{}\n\n{}", words[0], did_you_mean(words[0], names),
                     program_help());
  }
  if (std::ranges::any_of(words, is_help_option)) return say(command_help(*command));
  return command->run(job, parse_arguments(*command, std::span(words).subspan(1)));
}

void run_job(const std::vector<std::string>& words) {
  if (const Command* command = words.empty() ? nullptr : find_command(words[0]); command && !command->run)
    become_python(command->python_module, std::span(words).subspan(1));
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
    upcast::run_job(upcast::with_command_first({argv + 1, argv + argc}));
    return upcast::kExitFinished;
  } catch (const std::exception& error) {  // before there was a job to end
    std::fprintf(stderr, "error: %s\n", upcast::printable(error.what()).c_str());
    return upcast::kExitFailure;
  }
}
