#include "src/report/run_log.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "src/report/event_file.h"
#include "src/report/journal.h"
#include "src/report/metrics_file.h"
#include "src/support/log.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

using Clock = std::chrono::steady_clock;

std::string clock_time(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

// The objective's accuracy and margin, where it has them.
std::string headline(const Metrics& metrics) {
  std::string text;
  for (const auto& [name, value] : metrics) {
    if (name == "accuracy" || name == "rewards/accuracies")
      text.insert(0, fmt::format("  accuracy {:.2f}", value));
    if (name == "margin" || name == "rewards/margins") text += fmt::format("  margin {:.3g}", value);
  }
  return text;
}

// The progress line of an evaluation leaves the finer figures to the files.
bool is_detail(std::string_view name) {
  return name.starts_with("f1/") || name.starts_with("logps/") || name.starts_with("log_odds") ||
         name == "rewards/chosen" || name == "rewards/rejected";
}

// The figures over all the examples, and then only the loss of each evaluation set. A set's figure is known
// by its name, SET_FIGURE, where there are both a SET_loss and a FIGURE.
std::string evaluation_line(const EvalRecord& evaluation) {
  constexpr int kMostSets = 6;
  std::set<std::string> names = {"loss"};
  for (const auto& metric : evaluation.extra) names.insert(metric.first);
  const auto figure_of_set = [&](const std::string& name) -> std::string {
    for (size_t end = name.find('_'); end != std::string::npos; end = name.find('_', end + 1)) {
      if (names.contains(name.substr(0, end) + "_loss") && names.contains(name.substr(end + 1)))
        return name.substr(end + 1);
    }
    return "";
  };
  std::string line = fmt::format("  eval_loss {:.4f}", evaluation.eval_loss);
  std::string losses;
  int sets = 0;
  for (const auto& [name, value] : evaluation.extra) {
    const std::string figure = name == "nll_loss" ? "" : figure_of_set(name);
    const std::string text = fmt::format("  eval_{} {:.4f}", printable_line(name), value);
    if (figure.empty() && !is_detail(name)) line += text;
    if (figure == "loss" && ++sets <= kMostSets) losses += text;
  }
  return line + losses + (sets > kMostSets ? fmt::format("  and {} more sets", sets - kMostSets) : "");
}

Json sample_to_json(const Sample& sample) {
  Json fields;
  const auto add = [&](const std::string& name, const auto& text, const std::vector<int32_t>& ids) {
    if (text) {
      fields[name] = *text;
    } else if (!ids.empty()) {
      fields[name + "_ids"] = ids;
    }
  };
  add("prompt", sample.prompt, sample.prompt_ids);
  add("expected", sample.expected, sample.expected_ids);
  if (sample.text) fields["text"] = *sample.text;
  fields["ids"] = sample.ids;
  fields["finish"] = sample.finish;
  return fields;
}

}  // namespace

struct RunLog::Sinks {
  MetricsFile metrics;
  EventFile events;
  int64_t resumed_at;
  int64_t total_steps;
  fs::path samples_path;
  std::optional<MetricsFile> samples;  // only a run with samples has the file
  Clock::time_point started = Clock::now();
  bool on_terminal = terminal_columns() > 0;

  // `group` prefixes TensorBoard's tags, as in transformers: train/loss, eval/loss.
  void write(Json record, const Metrics& extra, const std::string& group) {
    for (const auto& [name, value] : extra) record[name] = value;
    journal_warnings(samples_path.parent_path(), record.at("step"));
    if (!metrics.append(record)) return;  // TensorBoard cannot replace the step's earlier event
    Metrics scalars;
    for (const auto& [name, value] : record.items()) {
      if (name == "step") continue;
      const size_t prefix = name.starts_with(group + "_") ? group.size() + 1 : 0;
      scalars.emplace_back(fmt::format("{}/{}", group, name.substr(prefix)), value.get<double>());
    }
    events.add_scalars(record.at("step").get<int64_t>(), scalars);
  }

  void show(const UpdateRecord& update) const {
    const double elapsed = std::chrono::duration<double>(Clock::now() - started).count();
    const int64_t steps_left = std::max<int64_t>(total_steps - update.step, 0);
    const std::string left =
        clock_time(elapsed * steps_left / std::max<int64_t>(update.step - resumed_at, 1));
    const std::string scale = update.loss_scale == 1 ? "" : fmt::format("  scale {:g}", update.loss_scale);
    if (!on_terminal || steps_left == 0) {
      show_status("");
      info("step {}/{}  loss {:.4f}{}  grad_norm {:.3g}  lr {:.2e}{}  {:.0f} tokens/s  {} left", update.step,
           total_steps, update.loss, headline(update.extra), update.grad_norm, update.learning_rate, scale,
           update.tokens_per_second, left);
      return;
    }
    constexpr int64_t kBarWidth = 20;
    show_status(fmt::format("[{:-<{}}] {}/{}  {} left  loss {:.4f}{}  {:.0f} tokens/s{}",
                            std::string(kBarWidth * update.step / total_steps, '#'), kBarWidth, update.step,
                            total_steps, left, update.loss, headline(update.extra), update.tokens_per_second,
                            scale));
  }
};

RunLog::RunLog(const fs::path& output, int64_t completed_steps, int64_t total_steps)
    : sinks_(new Sinks{MetricsFile(output / kMetricsFileName, completed_steps),
                       EventFile(output / "tensorboard", completed_steps == 0 ? 0 : completed_steps + 1),
                       completed_steps, total_steps, output / kSamplesFileName}) {
  if (fs::exists(sinks_->samples_path)) sinks_->samples.emplace(sinks_->samples_path, completed_steps);
}

RunLog::~RunLog() {
  show_status("");
}

void RunLog::record(const UpdateRecord& update) {
  sinks_->write({{"step", update.step},
                 {"loss", update.loss},
                 {"grad_norm", update.grad_norm},
                 {"learning_rate", update.learning_rate},
                 {"loss_scale", update.loss_scale},
                 {"overflow_retries", update.overflow_retries},
                 {"tokens", update.tokens},
                 {"tokens_per_second", update.tokens_per_second},
                 {"peak_memory_bytes", update.peak_memory_bytes},
                 {"gathered_bytes", update.gathered_bytes}},
                update.extra, "train");
  sinks_->show(update);
}

void RunLog::record(const EvalRecord& evaluation) {
  Metrics figures = {{"eval_loss", evaluation.eval_loss}};
  for (const auto& [name, value] : evaluation.extra) figures.emplace_back("eval_" + name, value);
  sinks_->write({{"step", evaluation.step}}, figures, "eval");
  info("step {}/{}{}", evaluation.step, sinks_->total_steps, evaluation_line(evaluation));
}

void RunLog::record(const SamplesRecord& record) {
  Json samples = Json::array();
  for (const Sample& sample : record.samples) samples.push_back(sample_to_json(sample));
  if (!sinks_->samples) sinks_->samples.emplace(sinks_->samples_path, sinks_->resumed_at);
  sinks_->samples->append({{"step", record.step}, {"samples", samples}});
}

}  // namespace upcast
