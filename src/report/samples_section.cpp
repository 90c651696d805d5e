#include <fmt/format.h>

#include <map>
#include <span>
#include <vector>

#include "src/report/markup.h"
#include "src/report/metrics_file.h"
#include "src/report/sections.h"

namespace upcast {
namespace {

constexpr size_t kLatestShown = 3;  // with the first; those between are folded away
constexpr int kPromptsShown = 4;

// Evaluations in a row that gave the same answer.
struct Answer {
  int64_t first_step = 0;
  int64_t last_step = 0;
  std::string text;
  bool was_cut = false;
};

struct History {
  std::string prompt;
  std::string expected;
  std::vector<Answer> answers;
};

// The text of a sample's field or, without a tokenizer, its ids.
std::string shown(const Json& sample, const char* text_key, const char* ids_key) {
  const Json text = sample.value(text_key, Json());
  if (text.is_string()) return text.get<std::string>();
  std::string ids;
  for (const Json& id : sample.value(ids_key, Json())) ids += (ids.empty() ? "" : " ") + id.dump();
  return ids;
}

// A resumed run may have other prompts, so a prompt is known by its words, and its copies by their order.
std::vector<History> read_histories(const std::filesystem::path& path) {
  std::vector<History> histories;
  std::map<std::string, size_t> places;
  for_each_metric(path, [&](const Json& record) {
    const auto step = record.at("step").get<int64_t>();
    std::map<std::string, int> copies;
    for (const Json& sample : record.value("samples", Json())) {
      if (!sample.is_object()) continue;
      History history{shown(sample, "prompt", "prompt_ids"), shown(sample, "expected", "expected_ids")};
      const std::string key = Json::array({history.prompt, history.expected}).dump();
      const auto [place, is_new] = places.emplace(key + std::to_string(copies[key]++), histories.size());
      if (is_new) histories.push_back(std::move(history));

      std::vector<Answer>& answers = histories[place->second].answers;
      Answer answer{step, step, shown(sample, "text", "ids"), sample.value("finish", Json()) == "length"};
      if (!answers.empty() && answers.back().text == answer.text &&
          answers.back().was_cut == answer.was_cut) {
        answers.back().last_step = step;
      } else {
        answers.push_back(std::move(answer));
      }
    }
  });
  return histories;
}

std::string passage(const std::string& title, const std::string& text) {
  return fmt::format(R"(<div class="passage"><small>{}</small><p dir="auto">{}</p></div>)", title,
                     text.empty() ? "<em>empty</em>" : escaped(text));
}

std::string steps(int64_t first, int64_t last) {
  return first == last ? fmt::format("Step {}", first) : fmt::format("Steps {} to {}", first, last);
}

std::string passages(std::span<const Answer> answers) {
  std::string html;
  for (const auto& [first_step, last_step, text, was_cut] : answers)
    html += passage(steps(first_step, last_step) + (was_cut ? ", did not stop" : ""), text) + "\n";
  return html;
}

std::string answers_column(std::span<const Answer> answers) {
  if (answers.size() <= kLatestShown + 2) return passages(answers);
  const auto between = answers.subspan(1, answers.size() - 1 - kLatestShown);
  return fmt::format("{}<details><summary>{}: {} more answers</summary>\n{}</details>\n{}",
                     passages(answers.first(1)), steps(between.front().first_step, between.back().last_step),
                     between.size(), passages(between), passages(answers.last(kLatestShown)));
}

}  // namespace

std::string samples_section(const ReportedRun& run) {
  std::string html;
  int number = 0;
  const std::vector<History> histories = read_histories(run.output / kSamplesFileName);
  for (const auto& [prompt, expected, answers] : histories) {
    if (number == kPromptsShown)
      html += fmt::format("<details><summary>More prompts: {}</summary>\n", histories.size() - number);
    html += fmt::format(
        "<section class=\"sample\">\n<div class=\"asked\">{}{}</div>\n<div>{}</div>\n</section>\n",
        passage(fmt::format("Prompt {}", ++number), prompt),
        expected.empty() ? "" : passage("Expected", expected), answers_column(answers));
  }
  return html.empty() ? "" : "<h2>Samples</h2>\n" + html + (number > kPromptsShown ? "</details>\n" : "");
}

}  // namespace upcast
