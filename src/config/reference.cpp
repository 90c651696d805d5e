// The schema as text: a resolved config, the help and the reference.
#include "src/config/reference.h"

#include <fmt/format.h>

#include <set>
#include <sstream>

#include "src/config/json_schema.h"
#include "src/config/schema.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

std::string section_of(const Key& key) {
  const size_t dot = key.name.find('.');
  return dot == std::string::npos ? "" : key.name.substr(0, dot);
}

std::string with_default(const Key& key) {
  const Json value = key.field.get();
  return fmt::format("{}={}", key.name, value.is_null() ? "" : yaml_text(value));
}

std::string with_choices(const Key& key) {
  return key.help + (key.field.words.empty() ? "" : " Choices: " + key.field.type + ".");
}

// Writes dotted keys, in the schema's order, as nested maps.
class Outline {
 public:
  std::string text;

  // Opens the sections that `name` lies in. Returns the indentation of its line, and its last part.
  std::pair<std::string, std::string> enter(const std::string& name) {
    size_t start = 0;
    std::string indent;
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start)) {
      if (!lies_under(previous_, name.substr(0, dot))) {
        text += fmt::format("{}{}{}:\n", start == 0 ? "\n" : "", indent, name.substr(start, dot - start));
      }
      start = dot + 1;
      indent += "  ";
    }
    previous_ = name;
    return {indent, name.substr(start)};
  }

 private:
  std::string previous_;
};

Json relative_to(const fs::path& folder, Json value) {
  if (value.is_array()) {
    for (Json& item : value) item = relative_to(folder, item);
    return value.size() == 1 ? value[0] : value;
  }
  const std::string prefix = folder.string() + "/";
  if (folder.empty() || !value.is_string() || !value.get<std::string>().starts_with(prefix)) return value;
  return "./" + value.get<std::string>().substr(prefix.size());
}

}  // namespace

std::string wrapped(const std::string& text, const std::string& margin) {
  constexpr size_t kWidth = 100;
  std::string lines;
  std::string line;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (!line.empty() && line.size() + 1 + word.size() > kWidth) lines += std::exchange(line, "") + "\n";
    line += (line.empty() ? margin : " ") + word;
  }
  return lines + line + "\n";
}

std::string help_row(const std::string& term, const std::string& meaning, size_t column) {
  std::string text = wrapped(meaning, std::string(column, ' '));
  const std::string start = "  " + term + "  ";
  return start.size() > column ? "  " + term + "\n" + text : text.replace(0, start.size(), start);
}

std::string config_yaml(const Config& config) {
  Config copy = config;
  Outline outline;
  for (const Key& key : schema(copy)) {
    if (key.role == KeyRole::command || !key.applies_to(copy)) continue;
    const auto [indent, leaf] = outline.enter(key.name);
    outline.text += fmt::format("{}{}: {}\n", indent, leaf, yaml_text(key.field.get()));
  }
  return outline.text;
}

std::string starter_config(const Config& config, const fs::path& file, bool has_json_schema) {
  static const std::set<std::string> usual = {"output",
                                              "model.storage",
                                              "model.new_tokens",
                                              "model.special_tokens",
                                              "model.eos_token",
                                              "adapter.r",
                                              "adapter.target_modules",
                                              "adapter.lora_alpha",
                                              "adapter.lora_dropout",
                                              "adapter.alpha",
                                              "adapter.oft_block_size",
                                              "objective.type",
                                              "objective.beta",
                                              "precision.compute",
                                              "data.eval",
                                              "data.text_unit",
                                              "data.columns",
                                              "data.ignore",
                                              "data.chat_template",
                                              "data.train_on",
                                              "data.max_length",
                                              "train.global_batch_size",
                                              "train.epochs",
                                              "train.time_limit",
                                              "train.eval_every",
                                              "optimizer.learning_rate",
                                              "optimizer.schedule",
                                              "optimizer.warmup_steps",
                                              "checkpoint.every_steps",
                                              "merge.after_training"};
  const fs::path folder = file.empty() ? "" : fs::weakly_canonical(fs::absolute(file).parent_path());
  Config copy = config;
  if (!config.set_at.contains("output")) copy.output.clear();

  Outline outline;
  outline.text = fmt::format(
      "#   upcast prepare {0}\n#   mpirun -np 2 upcast train {0}\n#\n"
      "# A key behind a '#' has the value shown. `upcast config --help` lists all the keys.\n{1}\n",
      file.empty() ? "CONFIG.yaml" : shell_word(file.string()),
      has_json_schema ? fmt::format("# yaml-language-server: $schema=./{}\n", kJsonSchemaFile) : "");
  for (const Key& key : schema(copy)) {
    const bool given = config.set_at.contains(key.name);
    if (!given && !(usual.contains(key.name) && key.applies_to(copy))) continue;
    const auto [indent, leaf] = outline.enter(key.name);
    const Json value = key.role == KeyRole::result ? key.field.get() : relative_to(folder, key.field.get());
    outline.text += wrapped(with_choices(key), indent + "## ");
    outline.text += fmt::format("{}{}{}:{}\n", indent, given ? "" : "# ", leaf,
                                value.is_null() ? "" : " " + yaml_text(value));
  }
  return outline.text;
}

std::string config_help() {
  Config defaults;
  std::string text;
  std::string section;
  for (const Key& key : schema(defaults)) {
    if (std::exchange(section, section_of(key)) != section_of(key)) text += "\n";
    text +=
        fmt::format("  {}  ({})\n{}", with_default(key), key.field.type, wrapped(key.meaning(), "      "));
  }
  return text;
}

std::string keys_help(const std::vector<std::string>& names) {
  constexpr size_t kColumn = 35;
  Config defaults;
  const std::vector<Key> keys = schema(defaults);
  std::string text;
  for (const std::string& name : names) {
    const size_t before = text.size();
    for (const Key& key : keys) {
      if (lies_under(key.name, name)) text += help_row(with_default(key), with_choices(key), kColumn);
    }
    if (text.size() == before) throw std::logic_error(fmt::format("there is no key {}", name));
  }
  return text;
}

std::string config_reference() {
  constexpr const char* kRoles[] = {"free", "fixed", "contents", "one command"};
  Config defaults;
  std::string text;
  std::optional<std::string> section;
  for (const Key& key : schema(defaults)) {
    if (section != section_of(key)) {
      section = section_of(key);
      text +=
          fmt::format("\n### {}\n\n| Key | Value | Default | On resume | Meaning |\n|---|---|---|---|---|\n",
                      section->empty() ? "Top level" : *section);
    }
    const Json value = key.field.get();
    text += fmt::format("| `{}` | {} | {} | {} | {} |\n", key.name, key.field.type,
                        value.is_null() ? "" : "`" + yaml_text(value) + "`",
                        kRoles[static_cast<int>(key.role)], key.meaning());
  }
  return text;
}

}  // namespace upcast
