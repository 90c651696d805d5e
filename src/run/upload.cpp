#include "src/run/upload.h"

#include "src/peft/published_base.h"
#include "src/run/outputs.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

constexpr const char* kCardFile = "README.md";

struct Found {
  Output output;
  std::optional<Config> run;  // the one that wrote it, if that is known
};

bool is_as_listed(const Output& output, const std::string& name) {
  const fs::path path = output.folder / name;
  return output.files && output.files->contains(name) && fs::is_regular_file(path) &&
         hash_file(path) == output.files->at(name);
}

Found find_in_folder(const fs::path& folder, std::span<const std::string> overrides) {
  if (!overrides.empty())
    throw InputError("{} is neither a config nor a run, so it takes no settings", folder.string());
  const std::optional<Output> output = read_output(real_path(folder));
  if (!output) {
    throw InputError(
        "{} is not a run, nor an adapter or a merge that Upcast wrote. Of a sweep, name a member's folder. "
        "`hf upload` uploads any folder, with all that is in it",
        folder.string());
  }
  const fs::path run = output->folder.parent_path();
  const auto is_this = [&](const Output& other) { return other.folder == output->folder; };
  if (!has_run_config(run) || std::ranges::none_of(outputs_of(run), is_this)) return {*output};
  return {*output, load_config(run, {})};
}

Found find_in_run(const std::string& target, std::span<const std::string> overrides, bool wants_merge) {
  const Config config = load_config(target, {overrides.begin(), overrides.end()});
  if (!config.members.empty()) {
    throw InputError("{} is a sweep, and a repository holds one model. Name a member's folder, such as {}",
                     target, config.members.front().output.string());
  }
  wants_merge |= config.adapter.type == AdapterType::full;  // which has no adapter
  const fs::path& folder = wants_merge ? config.merge.output : config.export_adapter.output;
  const std::optional<Output> output = read_output(folder);
  if (!output || (output->kind == OutputKind::merge) != wants_merge) {
    throw InputError("{} holds no {} that Upcast wrote. `upcast {} {}` writes it", folder.string(),
                     wants_merge ? "merge" : "adapter", wants_merge ? "merge" : "export", shell_word(target));
  }
  return {*output, config};
}

// What a card for a merge can say: the base, and the card of the same adapter, unless that was edited.
void add_sources(Json& facts, const Output& merge, const Config& run) {
  for (const Output& other : outputs_of(run.output)) {
    if (other.kind == OutputKind::adapter && other.origin.same_training(merge.origin) &&
        is_as_listed(other, kCardFile))
      facts["adapter_card"] = other.folder / kCardFile;
  }
  const PublishedBase base = publish_base(run.model.path, run.model.revision);
  if (base.kind == PublishedBase::Kind::hub) facts["base_model"] = base.name;
}

}  // namespace

bool asks_about_upload(std::span<const std::string> words) {
  return words.size() >= 3 && words[0] == "--describe-upload";
}

int describe_upload(std::span<const std::string> words) {
  const bool wants_merge = words[1] == "merge";
  const std::string& target = words[2];
  const auto [output, run] = fs::is_directory(target) && !has_run_config(target)
                                 ? find_in_folder(target, words.subspan(3))
                                 : find_in_run(target, words.subspan(3), wants_merge);
  const bool is_merge = output.kind == OutputKind::merge;
  if (wants_merge && !is_merge)
    throw InputError("{} holds an adapter, but --merged asks for a merge", output.folder.string());

  const std::optional<Origin> result = run ? result_of(run->output) : std::nullopt;
  const Json summary = run ? look_at_run_folder(run->output).summary : Json();
  const bool has_finished = summary.is_object() && summary.value("finished", Json()) == true;
  Json facts = {{"folder", output.folder},
                {"is_merge", is_merge},
                {"step", output.origin.step ? Json(*output.origin.step) : Json()},
                {"holds", describe(output, result)},
                {"is_stale", is_stale(output, result)},
                {"is_unfinished", run && !has_finished},
                {"run", run ? Json(run->output) : Json()},
                {"files", output.files ? Json::object() : Json()}};
  for (const auto& [name, hash] : output.files.value_or(Fingerprints()))
    facts["files"][name] = is_as_listed(output, name);
  if (is_merge && run) add_sources(facts, output, *run);
  fmt::print("{}\n", facts.dump(-1, ' ', false, Json::error_handler_t::replace));
  return kExitFinished;
}

}  // namespace upcast
