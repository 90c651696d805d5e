// upcast prepare: fetches and builds all that a job needs, and shows what the model will be trained on.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "src/cli/shared_config.h"
#include "src/data/batching.h"
#include "src/data/prepare.h"
#include "src/data/store_summary.h"
#include "src/run/cohort.h"
#include "src/run/rehearsal.h"
#include "src/run/training_start.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

// A held-out fraction has no records of its own to show.
void print_store(std::string_view key, const SourceStore& store, const ObjectiveConfig& objective,
                 bool with_records) {
  const StoreSummary summary(store);
  fmt::print("\n{}: {}\n  store: {}\n", source_label(key, store.name), summary.totals(store),
             printable_line(store.path.string()));
  if (const auto classes = summary.classes(store)) fmt::print("  {}\n", *classes);
  if (with_records) {
    for (const std::string& remark : summary.remarks()) fmt::print("  {}\n", remark);
    if (!summary.lost_tokens()) fmt::print("  nothing was truncated or dropped\n");
  }
  fmt::print("Examples by length in tokens:\n{}",
             length_histogram(TokenStore(StoreRef{{store}}).token_counts()));
  if (!with_records) return;
  // Under mpirun, isatty(stdout) is true even when mpirun's own output goes to a file.
  const bool colour = isatty(STDOUT_FILENO) && terminal_columns() > 0 && !std::getenv("NO_COLOR");
  const std::string marked =
      fmt::format(", with their supervised tokens {}", colour ? "highlighted" : "in [[ ]]");
  fmt::print("The first records{}:\n{}", objective.scores() ? "" : marked, summary.samples(colour));
}

void print_data(const Config& config, const ModelFolders& folders, const PreparedData& data) {
  fmt::print("model: {}\n", printable_line(folders.model.string()));
  if (data.tokenizer.size > 0) {
    fmt::print("tokenizer: {} tokens, {} of them new\n  files: {}\n", data.tokenizer.size,
               data.tokenizer.new_token_ids.size(), printable_line(data.tokenizer.folder.string()));
  }
  for (const SourceStore& source : data.train->sources)
    print_store("data.train", source, config.objective, true);
  for (const SourceStore& source : data.eval.value_or(StoreRef()).sources)
    print_store("data.eval", source, config.objective, !config.data.eval.fraction);
}

void print_run(const Rehearsal& rehearsal) {
  const auto& [config, data, built, start] = rehearsal;
  fmt::print("\n");
  for (const std::string& line : describe_batches(config, TokenStore(*data.train), start))
    fmt::print("{}\n", line);
  for (const std::string& remark : remarks_on_the_whole(config, data)) fmt::print("{}\n", remark);
  std::fflush(stdout);
}

OpenedBase find_base(dist::Job& job, const ChosenAdapter& start, const RunFolder& folder, KnownBases& known) {
  if (lacks_weights(start.config)) {
    OpenedBase base = preview_base(job, start, ModelFiles::kNoWeights);
    warn("{} holds no weights yet, so only its config.json is checked", base.folders.model.string());
    return base;
  }
  const auto rehearse = [&](const OpenedBase& preview) {
    rehearse_training(job, start, folder, preview, {});
  };
  // open_base() reads every weight to hash it, which is useful only if there is a recorded
  // hash to compare with.
  return start.base ? open_base(job, start, rehearse, known) : fetch_base(job, start, rehearse, known);
}

}  // namespace

int prepare_command(dist::Job& job, const Arguments& arguments) {
  const Config given = load_config(arguments.target, arguments.overrides);
  KnownBases known;
  std::set<std::string> shown;
  for (const Config& config : runs_of(given)) {
    const std::string name = given.members.empty() ? "" : member_name(config);
    as_member(name, [&] {
      const RunFolder folder = read_run_folder(job, config.output);
      const ChosenAdapter start = choose_training_start(job, config, folder);
      require_key(start.config, "data.train");
      const OpenedBase base = find_base(job, start, folder, known);
      const Rehearsal rehearsal = rehearse_training(job, start, folder, base, {});
      if (job.rank() != 0) return;
      const PreparedData& data = rehearsal.data;
      const bool is_new =
          shown.insert(data.train->fingerprint() + (data.eval ? data.eval->fingerprint() : "")).second;
      if (!name.empty())
        fmt::print("{}{}:{}\n", is_new && shown.size() > 1 ? "\n" : "", name,
                   is_new ? "" : " data that is shown above");
      if (is_new) print_data(rehearsal.config, base.folders, data);
      print_run(rehearsal);
    });
  }
  job.barrier();
  return kExitFinished;
}

}  // namespace upcast
