// `upcast generate`: answers a file of prompts, or chats. Like eval, it is safe while the run trains.
#include <unistd.h>

#include <chrono>

#include "dist/together.h"
#include "src/cli/chat.h"
#include "src/cli/use_adapter.h"
#include "src/generate/memory.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

// A script that was started from a terminal inherits its input, but takes the output elsewhere.
bool wants_chat(dist::Job& job, const Config& config) {
  if (!config.generate.prompts.empty()) return false;
  const bool chats = dist::rank_zero_finds(job, [&] {
    return reaches_terminal(STDIN_FILENO) && (reaches_terminal(STDOUT_FILENO) || !config.evaluates());
  });
  if (chats || config.evaluates()) return chats;
  throw InputError(
      "`upcast generate` has nothing to answer. Name a file of records in generate.prompts or data.eval, or "
      "run it on a terminal for a chat");
}

// Prints each answer as soon as it and those before it are finished. Only rank 0 has `text` and `prompts`.
class Printer {
 public:
  Printer(dist::Job& job, Prompts* text, std::span<const Prompt> prompts)
      : job_(job), text_(text), prompts_(prompts) {}

  void operator()(const std::vector<Answer>& answers) {
    for (; printed_ < answers.size() && answers[printed_].finish != Finish::unfinished; ++printed_) {
      const Answer& answer = answers[printed_];
      show_status("");
      if (answer.finish == Finish::not_finite)
        fail_on_logits(job_, text_ ? prompts_[printed_].origin : "", answer);
      if (text_) print(answer);
    }
    show_status(printed_ < answers.size() ? fmt::format("Answered {} of {} prompts, with {} tokens so far",
                                                        printed_, answers.size(), tokens_in(answers))
                                          : "");
  }

  static size_t tokens_in(const std::vector<Answer>& answers) {
    size_t tokens = 0;
    for (const Answer& answer : answers) tokens += answer.ids.size();
    return tokens;
  }

 private:
  void print(const Answer& answer) const {
    Json line = {{"ids", answer.ids}, {"finish", answer.finish == Finish::stop ? "stop" : "length"}};
    if (text_->has_tokenizer()) line["text"] = text_->decode({&answer.ids, 1}).front();
    fmt::print("{}\n", printable_json(line.dump()));
    if (std::fflush(stdout) != 0) throw SystemError("cannot write to standard output");
  }

  dist::Job& job_;
  Prompts* text_;
  std::span<const Prompt> prompts_;
  size_t printed_ = 0;
};

void answer_all(Generator generator, std::span<const Ids> ids, Printer printer) {
  const auto start = std::chrono::steady_clock::now();
  generator.after_step = std::ref(printer);
  const std::vector<Answer> answers = generator.answer(generator.walker.model.adapter(), ids);
  printer(answers);  // prompts that fill the context take no step

  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const size_t tokens = Printer::tokens_in(answers);
  info("Generated {} tokens for {} prompt(s) in {:.2f} s: {:.1f} tokens/s", tokens, answers.size(), seconds,
       static_cast<double>(tokens) / seconds);
  const Endings& endings = generator.endings;
  const auto cut = std::ranges::count_if(answers, [&](const Answer& answer) {
    return answer.finish == Finish::length && std::ssize(answer.ids) < endings.max_new_tokens;
  });
  if (cut > 0 && endings.context)
    warn("{} answer(s) were cut off where they filled the model's context of {} tokens", cut,
         *endings.context);
}

}  // namespace

int generate_command(dist::Job& job, const Arguments& arguments) {
  const ChosenAdapter chosen = choose(job, arguments);
  const Config& config = chosen.config;
  if (config.objective.scores()) {
    throw InputError(
        "a classifier or a reward model gives scores, and has no head for tokens, so it cannot generate. "
        "`upcast eval` scores it");
  }
  const bool chats = wants_chat(job, config);
  if (!chosen.exists())
    info("{} holds no checkpoint, and adapter.init_from is not set: the base model answers",
         config.output.string());
  require_finite_start(chosen);
  const bool new_template = takes_new_template(chosen);
  const Platform platform(job, config);
  const auto read = [&](const OpenedBase& model) {
    return read_data(job, config, chosen, model, DataParts::kTokenizerOnly, new_template);
  };
  const OpenedBase base = open_trained_base(job, chosen, read);
  const PreparedData data = read(base);
  if (chats && data.tokenizer.files.empty())
    throw InputError(
        "a chat needs a tokenizer. Set model.tokenizer, or give records of ids in generate.prompts");

  const ModelFacts facts = model_facts(config, chosen, base);
  const auto text = job.rank() == 0 ? std::make_unique<Prompts>(config, facts, data) : nullptr;
  const BuiltModel built = build_model(platform, config, chosen, base, data, /*fresh_adapter=*/false);
  std::vector<Prompt> prompts;
  std::vector<Ids> ids;
  dist::on_rank_zero(job, "reading the prompts", [&] {
    if (!chats) prompts = text->read();
    for (Prompt& prompt : prompts) ids.push_back(std::move(prompt.ids));
    return "";
  });
  // A chat's base is placed for a dialogue of this many tokens.
  constexpr int64_t kUsualDialogue = 2048;
  ids = chats ? std::vector<Ids>{Ids(std::min(kUsualDialogue, facts.context.value_or(kUsualDialogue)))}
              : share_prompts(job, ids);

  const Model& model = *built.model;
  const Endings endings{config.generate.max_new_tokens, data.stop_tokens, facts.context};
  const GenerationMemory memory(model, config, platform.hardware(), demand_of(model.spec(), ids, endings));
  const MemoryPlan plan = memory.choose();
  load_adapter(platform, config, chosen, base, built, plan.expert_size);
  if (!chats)
    info("Answering {} prompt(s), up to {} at once on a rank", ids.size(),
         memory.slots(plan, /*beside_training=*/false));
  if (plan.expert_size > 1) info("{} ranks divide each layer's experts among them", plan.expert_size);
  if (plan.shard_size > 1)
    info("The {} is sharded over {} ranks, and so is gathered again for every token",
         plan.expert_size > 1 ? "rest" : "base", plan.shard_size);
  Walker walker(platform, model, plan);

  const Generator generator{walker, config, endings};
  if (!chats) {
    answer_all(generator, ids, {job, text.get(), prompts});
    return kExitFinished;
  }
  if (config.evaluates())
    info("To answer the prompts of data.eval instead, send the output to a file or a pipe");
  chat(generator, text.get());
  return kExitFinished;
}

}  // namespace upcast
