#include "src/cli/use_adapter.h"

#include <fmt/ranges.h>

#include "src/cli/shared_config.h"
#include "src/run/rehearsal.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {

ChosenAdapter choose(dist::Job& job, const Arguments& arguments) {
  Config given = shared_config(job, arguments);
  require_one_run(given);
  fit_expert_size(given, job.size(), given.on_command_line("parallel.expert_size"));
  return choose_trained(job, given, read_run_folder(job, given.output));
}

OpenedBase open_trained_base(dist::Job& job, const ChosenAdapter& chosen, const ReadData& read, bool merges) {
  require_trained_tokenizer(job, chosen);
  KnownBases known;
  OpenedBase base = open_base(
      job, chosen,
      [&](const OpenedBase& preview) { rehearse_use(job, chosen, preview, read(preview), merges); }, known);
  require_trained_base(chosen, base);
  return base;
}

bool takes_new_template(const ChosenAdapter& chosen) {
  const Config& config = chosen.config;
  if (!asks_for_new_template(chosen, config.on_command_line("data.chat_template"))) return false;
  std::vector<std::string> keys = config.checkpoint.allow_changes;
  if (change_allowed(keys, "data.chat_template")) {
    info("Allowed change: data.chat_template: it is another template");
    return true;
  }
  keys.emplace_back("data.chat_template");
  throw InputError(
      "data.chat_template: {} is not the template that {} was trained with. Leave the setting out, or go on "
      "with 'checkpoint.allow_changes=[{}]'",
      config.data.chat_template->string(), chosen.location, fmt::join(keys, ", "));
}

}  // namespace upcast
