#include "src/cli/shared_config.h"

#include "dist/together.h"
#include "src/config/settings.h"
#include "src/engine/platform.h"
#include "src/support/hash.h"

namespace upcast {

Config shared_config(dist::Job& job, const Arguments& arguments) {
  Config config = load_config(arguments.target, arguments.overrides);
  job.set_timeout(config.parallel.timeout);
  Config compared = config;
  compared.cache_dir.clear();  // only rank 0's is used, and its default depends on the environment
  dist::require_agreement(job, "config",
                          Hasher().add(config_yaml(compared)).add(command_settings(config).dump()).hex());
  return config;
}

}  // namespace upcast
