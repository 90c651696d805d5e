// The one list of config keys. Parsing, checks, config.yaml, resume checks, --help, the reference and the
// JSON Schema all use it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "src/config/fields.h"

namespace upcast {

enum class KeyRole {
  neutral,   // does not affect the result, so it may differ when a run resumes
  result,    // changes the result
  location,  // a path or Hub id: it may differ on resume, but the contents there may not
  command,   // applies to one command only, and is not saved in the run's config.yaml
};

struct Key {
  std::string name;
  KeyRole role;
  Field field;
  std::string help;
  std::vector<AdapterType> only_for;      // empty: every type
  std::vector<ObjectiveType> objectives;  // likewise

  bool applies_to(const Config& config) const;
  bool is_recorded() const { return role == KeyRole::result || role == KeyRole::location; }
  std::string type_names() const;  // "loha, lokr" or "dpo, kto". Empty for a key of every type
  std::string meaning() const { return type_names().empty() ? help : "(" + type_names() + ") " + help; }
};

// In the order of the reference. The fields refer to `config`.
std::vector<Key> schema(Config& config);
const Key* find_key(const std::vector<Key>& keys, std::string_view name);

// Whether the dotted `name` is `section`, or a key within it.
bool lies_under(std::string_view name, std::string_view section);
// A suggestion, such as " Did you mean 'adapter.r'?", to append to an "unknown key" message.
std::string suggest_key(std::string_view unknown, const std::vector<Key>& keys);

// Values to set, by dotted key.
struct Assignment {
  YamlNode value;
  std::string origin;  // "lora.yaml:12"
  fs::path base;       // the folder that relative paths start from
};
using Assignments = std::map<std::string, Assignment>;

// Sets known keys, fills in the defaults that depend on the adapter's type, and checks each value and their
// combinations. Returns one line for each problem.
std::vector<std::string> assign(Config& config, const Assignments& assignments);

// Throws one InputError that lists the problems, if there are any.
void raise_problems(const std::vector<std::string>& problems);

}  // namespace upcast
