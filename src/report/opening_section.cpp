#include <fmt/ranges.h>

#include <algorithm>

#include "src/report/markup.h"
#include "src/report/sections.h"
#include "src/report/verdict.h"
#include "src/support/files.h"

namespace upcast {
namespace {

// A folder is known by the end of its path, such as "run/merged", and one in the Hub's cache by its id.
std::string model_name(const fs::path& path) {
  if (!path.is_absolute()) return path.string();
  constexpr std::string_view kCached = "models--";
  std::string id = path.parent_path().parent_path().filename().string();
  if (id.starts_with(kCached)) {
    id.erase(0, kCached.size());
    const size_t slash = id.find("--");
    return slash == std::string::npos ? id : id.replace(slash, 2, "/");
  }
  return (path.parent_path().filename() / path.filename()).string();
}

std::string adapter_words(const AdapterConfig& adapter) {
  using enum AdapterType;
  if (adapter.type == full) return "all weights";
  if (adapter.type == oft) return "OFT";
  const char* kind = adapter.type == loha   ? "LoHa"
                     : adapter.type == lokr ? "LoKr"
                     : adapter.use_dora     ? "DoRA"
                     : adapter.use_rslora   ? "rsLoRA"
                                            : "LoRA";
  return fmt::format("{} of rank {}", kind, adapter.r);
}

std::string data_words(const std::vector<DataSource>& sources) {
  constexpr size_t kMostNamed = 4;
  std::vector<std::string> names;
  for (const DataSource& source : sources) {
    if (!source.name.empty()) {
      names.push_back(source.name);
      continue;
    }
    for (const fs::path file : source.files) {
      const bool says_little = !file.is_absolute() || file.filename().string().starts_with('*');
      names.push_back((says_little ? file : file.filename()).string());
    }
  }
  const size_t named = std::min(names.size(), kMostNamed);
  return fmt::format("{}{}", fmt::join(std::span(names).first(named), ", "),
                     named < names.size() ? fmt::format(" and {} more", names.size() - named) : "");
}

std::string recipe(const Config& config) {
  constexpr std::array kObjectives = {"Supervised fine-tuning", "DPO",         "ORPO", "SimPO", "KTO",
                                      "A reward model",         "A classifier"};
  static_assert(kObjectives.size() == kWords<ObjectiveType>.size());
  const Storage storage = config.model.storage;
  return fmt::format(
      "{} on {}, with {}{}", kObjectives.at(static_cast<size_t>(config.objective.type)),
      data_words(config.data.train), adapter_words(config.adapter),
      storage == Storage::automatic ? "" : fmt::format(" and the base in {}", choice_name(storage)));
}

std::string paragraph(const std::string& text, const char* tag = "p") {
  return text.empty() ? "" : fmt::format("<{0}>{1}</{0}>\n", tag, escaped(text));
}

std::string key_figures(const ReportedRun& run) {
  std::string html;
  const auto add = [&](const char* title, const std::string& value) {
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", title, value);
  };
  // After a change of the evaluation data, step 0's figures are of other examples.
  const auto add_change = [&](const char* title, const char* field, const auto& show) {
    const std::optional<double> result = value_at(run.curve(field), run.result_step());
    const std::optional<double> start = value_at(run.curve(field), 0);
    if (!result || run.result_step() == 0) return;
    add(title, (start && run.figure("start_eval_loss") ? show(*start) + " &rarr; " : "") + show(*result));
  };
  const auto percent = [](double share) { return fmt::format("{:.1f}%", 100 * share); };
  add_change("Evaluation loss", "eval_loss", loss_number);
  add_change("Accuracy", "eval_accuracy", percent);
  add_change("Chosen answer preferred", "eval_rewards/accuracies", percent);
  if (run.curve("eval_rewards/margins").empty()) add_change("Token accuracy", "eval_token_accuracy", percent);
  add_change("Ends where it should", "eval_end_token_accuracy", percent);
  if (const std::optional<double> total = run.figure("total_steps")) {
    add(run.says("stopped_early") ? "Steps, stopped early" : "Steps",
        fmt::format("{}{}", run.steps(), *total == run.steps() ? "" : fmt::format(" of {:.0f}", *total)));
  }
  return html.empty() ? "" : "<dl class=\"key-figures\">" + html + "</dl>\n";
}

}  // namespace

std::string opening_section(const ReportedRun& run, bool is_merged, size_t warnings) {
  const std::string name = run.output.filename().string();
  std::string html =
      fmt::format("<h1>{}</h1>\n", escaped(run.config ? model_name(run.config->model.path) : name));
  if (run.config)
    html += fmt::format("<p class=\"note\">{}. Run: {}</p>\n", escaped(recipe(*run.config)), escaped(name));

  const Verdict verdict = judge(run, is_merged);
  html += fmt::format("<section class=\"verdict {}\">\n{}{}{}{}{}", choice_name(verdict.tone),
                      paragraph(verdict.headline, "strong"), paragraph(verdict.explanation),
                      paragraph(verdict.error, "pre"), paragraph(verdict.advice),
                      paragraph(verdict.command, "kbd"));
  if (warnings > 0)
    html +=
        fmt::format("<p><a href=\"#warnings\">{} warning{}</a></p>\n", warnings, warnings == 1 ? "" : "s");
  return html + "</section>\n" + key_figures(run);
}

}  // namespace upcast
