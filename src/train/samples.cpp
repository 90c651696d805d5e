#include "src/train/samples.h"

#include "dist/together.h"
#include "src/support/log.h"

namespace upcast {

Samples::Samples(dist::Job& job, const Config& config, const ModelFacts& facts, const PreparedData& data)
    : endings_{config.generate.max_new_tokens, data.stop_tokens, facts.context} {
  dist::on_rank_zero(job, "reading the prompts", [&] {
    text_ = std::make_unique<Prompts>(config, facts, data);
    prompts_ = text_->read(config.generate.samples);
    for (const Prompt& prompt : prompts_) ids_.push_back(prompt.ids);
    return "";
  });
  ids_ = share_prompts(job, ids_);
}

std::optional<std::vector<Sample>> Samples::take(const Generator& generator, const AdapterSet& set) const {
  const std::vector<Answer> answers = generator.answer(set, ids_);
  if (std::ranges::count(answers, Finish::unfinished, &Answer::finish) > 0) return std::nullopt;

  std::vector<Sample> samples;
  dist::on_rank_zero(generator.walker.platform.job, "decoding the samples", [&] {
    std::vector<Ids> new_ids;
    for (size_t i = 0; i < answers.size(); ++i) {
      const Finish finish = answers[i].finish;
      samples.push_back({.prompt = prompts_[i].text,
                         .expected = prompts_[i].expected,
                         .ids = new_ids.emplace_back(answers[i].ids),
                         .finish = finish == Finish::stop     ? "stop"
                                   : finish == Finish::length ? "length"
                                                              : "not finite",
                         .prompt_ids = prompts_[i].ids,
                         .expected_ids = prompts_[i].expected_ids});
    }
    if (!text_->has_tokenizer()) return "";
    // The tokenizer's process may have been killed in the course of a long run, which must outlive it.
    try {
      for (size_t i = 0; std::string& text : text_->decode(new_ids)) samples[i++].text = std::move(text);
    } catch (const std::runtime_error& error) {
      warn("the samples are kept as ids, because they could not be decoded: {}", error.what());
    }
    return "";
  });
  return samples;
}

}  // namespace upcast
