// upcast config: checks a config, and prints every setting as a run would take it. Or the JSON Schema.
#include "src/cli/commands.h"
#include "src/config/json_schema.h"
#include "src/config/settings.h"
#include "src/support/error.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

Json settings_of(const Config& config) {
  Json settings = lasting_settings(config);
  settings.update(command_settings(config));
  settings.erase("sweep");
  return settings;
}

}  // namespace

int config_command(dist::Job& job, const Arguments& arguments) {
  if (arguments.options.contains("schema")) {
    if (!arguments.target.empty() || !arguments.overrides.empty())
      throw InputError("--schema prints the same for every config, so give it no config and no settings");
    if (job.rank() == 0) fmt::print("{}", json_schema_text());
    return kExitFinished;
  }
  const Config config = load_config(arguments.target, arguments.overrides);
  Json settings = settings_of(config);
  for (const Config& member : config.members) settings["members"].push_back(settings_of(member));
  if (job.rank() == 0) fmt::print("{}\n", printable_json(settings.dump()));
  return kExitFinished;
}

}  // namespace upcast
