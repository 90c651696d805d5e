#include "src/cli/shared_config.h"

#include "dist/together.h"
#include "src/config/settings.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {

Config shared_config(dist::Job& job, const Arguments& arguments) {
  Config config = load_config(arguments.target, arguments.overrides);
  job.set_timeout(config.parallel.timeout);
  Hasher hasher;
  for (Config compared : runs_of(config)) {
    compared.cache_dir.clear();  // only rank 0's is used, and its default depends on the environment
    hasher.add(config_yaml(compared)).add(command_settings(compared).dump());
  }
  dist::require_agreement(job, "config", hasher.hex());
  return config;
}

void require_one_run(const Config& config) {
  if (config.members.empty()) return;
  throw InputError(
      "this config is a sweep of {} run(s), and this command takes one. Give it a member's folder, such as "
      "{}",
      config.members.size(), config.members.front().output.string());
}

void fit_expert_size(Config& config, int ranks, bool is_binding) {
  std::optional<int64_t>& size = config.parallel.expert_size;
  if (is_binding || ranks % size.value_or(1) == 0) return;
  info("parallel.expert_size was {}, which does not divide {} rank(s), so it is auto", *size, ranks);
  size.reset();
}

std::span<const Config> runs_of(const Config& config) {
  return config.members.empty() ? std::span(&config, 1) : std::span<const Config>(config.members);
}

}  // namespace upcast
