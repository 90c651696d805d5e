#include "src/cli/arguments.h"

#include <climits>
#include <filesystem>

#include "src/support/error.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

const Option& find_option(const Command& command, const std::string& spelled) {
  std::vector<std::string> known;
  for (const Option& option : command.options) {
    if (known.emplace_back("--" + option.name) == spelled) return option;
  }
  throw InputError("`upcast {0}` has no option {1}.{2}{3} See `upcast {0} --help`", command.name, spelled,
                   did_you_mean(spelled, known),
                   command.takes_folders ? "" : " Settings are written key=value, such as train.epochs=2.");
}

// Reads the option that `words` starts with, and returns the words after it.
std::span<const std::string> read_option(const Command& command, std::span<const std::string> words,
                                         Arguments& arguments) {
  const std::string& word = words.front();
  const std::string spelled = word.substr(0, word.find('='));
  const Option& option = find_option(command, spelled);
  std::string& value = arguments.options[option.name];
  if (option.value.empty()) {
    if (word != spelled) throw InputError("{} takes no value", spelled);
    return words.subspan(1);
  }
  value = word != spelled ? word.substr(spelled.size() + 1) : words.size() > 1 ? words[1] : "";
  if (value.empty()) throw InputError("{} needs a value", spelled);
  return words.subspan(word != spelled ? 1 : 2);
}

void read_operand(const Command& command, const std::string& word, Arguments& arguments) {
  if (command.takes_folders) {
    arguments.folders.push_back(word);
  } else if (word.find('=') != std::string::npos &&
             (!arguments.target.empty() || !std::filesystem::exists(word.substr(0, NAME_MAX)))) {
    arguments.overrides.push_back(word);
  } else if (arguments.target.empty()) {
    arguments.target = word;
  } else {
    throw InputError(
        "'{}' follows '{}', but only one config or folder can be given. Settings are written key=value", word,
        arguments.target);
  }
}

}  // namespace

Arguments parse_arguments(const Command& command, std::span<const std::string> words) {
  Arguments arguments;
  while (!words.empty()) {
    if (words.front().starts_with("-")) {
      words = read_option(command, words, arguments);
    } else {
      read_operand(command, words.front(), arguments);
      words = words.subspan(1);
    }
  }
  return arguments;
}

}  // namespace upcast
