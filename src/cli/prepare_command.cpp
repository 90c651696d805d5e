// upcast prepare: fetches and builds all that a job needs, and shows what the model will be trained on.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "src/cli/commands.h"
#include "src/config/config.h"
#include "src/data/prepare.h"
#include "src/data/store_summary.h"
#include "src/run/set_up.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// A held-out fraction has no records of its own to show.
void print_store(std::string_view key, const StoreRef& store, bool with_records) {
  const StoreSummary summary(store);
  fmt::print("\n{}: {}\n  store: {}\n", key, summary.totals(store), store.path.string());
  if (with_records) {
    for (const std::string& remark : summary.remarks()) fmt::print("  {}\n", remark);
    if (!summary.lost_tokens()) fmt::print("  nothing was truncated or dropped\n");
  }
  fmt::print("Examples by length in tokens:\n{}", length_histogram(TokenStore(store).token_counts()));
  if (!with_records) return;
  // Under mpirun, stdout is a terminal even when it ends in a file.
  const bool colour = isatty(STDOUT_FILENO) && terminal_columns() > 0 && !std::getenv("NO_COLOR");
  fmt::print("The first records, with their supervised tokens {}:\n{}", colour ? "highlighted" : "in [[ ]]",
             summary.samples(colour));
}

// `start` is what `upcast train` would go on from, so that this fills the cache with what that needs.
void prepare(const ChosenAdapter& start) {
  const Config& config = start.config;
  require_key(config, "data.train");
  const ModelFolders folders = fetch_base(start);
  ModelFacts facts = read_model_facts(folders.model);
  if (start.record) facts.embedding_rows = start.record->vocabulary.rows;
  const KeptText kept =
      kept_text(start, asks_for_new_template(start, config.set_at.contains("data.chat_template")));
  const PreparedData data = find_or_build_data(config, folders, facts, {.kept = kept});

  fmt::print("model: {}\n", folders.model.string());
  if (data.tokenizer.size > 0) {
    fmt::print("tokenizer: {} tokens, {} of them new\n  files: {}\n", data.tokenizer.size,
               data.tokenizer.new_token_ids.size(), data.tokenizer.folder.string());
  }
  print_store("data.train", *data.train, true);
  if (data.eval) print_store("data.eval", *data.eval, !config.data.eval.fraction);
  if (data.eval && !config.data.eval.fraction) {
    if (const auto overlap = overlap_remark(*data.train, *data.eval)) fmt::print("data.eval: {}\n", *overlap);
  }
  std::fflush(stdout);
}

}  // namespace

int prepare_command(dist::Job& job, const Arguments& arguments) {
  const Config given = load_config(arguments.target, arguments.overrides);
  const RunFolder folder = read_run_folder(job, given.output);
  const ChosenAdapter start =
      folder.newest_step ? choose_start(job, given, folder) : ChosenAdapter{.config = given};
  if (job.rank() == 0) prepare(start);
  job.barrier();
  return kExitFinished;
}

}  // namespace upcast
