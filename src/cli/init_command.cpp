// upcast init: a commented config to start from, in a new file or on stdout.
#include "src/cli/shared_config.h"
#include "src/config/json_schema.h"
#include "src/config/reference.h"
#include "src/config/sources.h"
#include "src/formats/model_folder.h"
#include "src/model/families/registry.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

// Checks only what needs neither the network nor Python.
void check_inputs(const Config& config) {
  require_key(config, "model.path");
  require_key(config, "data.train");
  if (fs::path(config.model.path).is_absolute()) read_model_spec(read_model_config(config.model.path));
  for (const std::string& file : files_of(config.data.train)) {
    const bool is_plain_path = file.starts_with('/') && file.find_first_of("*?[") == std::string::npos;
    if (is_plain_path && !fs::exists(file)) throw InputError("data.train: {} does not exist", file);
  }
}

// False if a file of the user's has that name.
bool write_json_schema_beside(const fs::path& config_file) {
  constexpr int64_t kLargest = 16 << 20;
  const fs::path path = config_file.parent_path() / kJsonSchemaFile;
  const bool is_free = !fs::exists(fs::symlink_status(path)) && path != config_file;
  const bool is_readable = fs::is_regular_file(path) && fs::file_size(path) <= kLargest;
  const std::string old = is_readable ? read_file(path, kLargest) : "";
  if (!is_free && !is_json_schema_of_upcast(old)) {
    warn("{} is not Upcast's JSON Schema, so it stays, and the config does not name it", path.string());
    return false;
  }
  if (const std::string text = json_schema_text(); text != old) write_file_atomically(path, text);
  return true;
}

}  // namespace

int init_command(dist::Job& job, const Arguments& arguments) {
  const Config config = load_config("", arguments.overrides);
  if (!config.members.empty())
    throw InputError("`upcast init` writes the config of one run. Add the sweep to that file");
  if (job.rank() != 0) return kExitFinished;
  check_inputs(config);
  const fs::path file = arguments.target;
  if (file.empty()) {
    fmt::print("{}", starter_config(config, file));
    return kExitFinished;
  }
  if (fs::exists(fs::symlink_status(file))) {
    throw InputError("{} already exists. Name a new file, or none to print the config", file.string());
  }
  make_folders(fs::absolute(file).parent_path());
  const bool has_json_schema = write_json_schema_beside(file);
  write_file_atomically(file, starter_config(config, file, has_json_schema));
  info(
      "Wrote {0}{1}. `upcast prepare {0}` shows the data as the model will see it, "
      "and `upcast train {0}` trains",
      shell_word(file.string()),
      has_json_schema ? fmt::format(", and {} for your editor", kJsonSchemaFile) : "");
  return kExitFinished;
}

}  // namespace upcast
