#include "src/cli/chat.h"

#include <unistd.h>

#include <iostream>

#include "src/support/error.h"
#include "src/support/log.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

void show(std::string_view text) {
  fmt::print("{}", printable(text));
  std::fflush(stdout);
}

// Rank 0's side of the chat.
class Dialogue {
 public:
  explicit Dialogue(Prompts& text) : text_(text), remembers_(text.takes_dialogues()) {
    info("{} Ctrl-D ends the chat.",
         remembers_ ? "Type a message. /new forgets the earlier ones, and"
                    : "This model takes no dialogues, so each line is a prompt of its own.");
  }

  // The prompt that ends in the user's next message. None at the end of input.
  std::vector<Ids> ask() {
    for (std::string line; show("> "), std::getline(std::cin, line);) {
      if (line == "/new" || !remembers_) history_.clear();
      if (line == "/new" || line.find_first_not_of(" \t") == std::string::npos) continue;
      history_.push_back({"user", line});
      try {
        return {text_.encode(history_)};
      } catch (const InputError& error) {
        history_.pop_back();
        warn("{}{}", error.what(), history_.empty() ? "" : "\n/new starts another dialogue");
      }
    }
    show("\n");
    return {};
  }

  void stream(const Answer& answer) { show(text_.decode_more(answer.ids, shown_)); }

  void finish(const Answer& answer, const Endings& endings) {
    show(text_.decode_more(answer.ids, shown_, /*is_finished=*/true) + "\n");
    history_.push_back({"assistant", std::exchange(shown_, {})});
    if (answer.finish != Finish::length) return;
    if (std::ssize(answer.ids) < endings.max_new_tokens) {
      info("The answer was cut off: the model's context is full. /new starts another dialogue");
    } else {
      info("The answer was cut off at generate.max_new_tokens={}", endings.max_new_tokens);
    }
  }

 private:
  Prompts& text_;
  bool remembers_;
  std::vector<ChatMessage> history_;
  std::string shown_;  // of the answer under way
};

}  // namespace

// mpirun gives its ranks a pipe for input and a terminal of its own for output, whatever it was given itself.
bool reaches_terminal(int descriptor) {
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) return isatty(descriptor) != 0;
  std::error_code ignored;
  const std::string file = fs::read_symlink(fmt::format("/proc/{}/fd/{}", getppid(), descriptor), ignored);
  return file.starts_with("/dev/pts/") || file.starts_with("/dev/tty");
}

void fail_on_logits(dist::Job& job, const std::string& prompt, const Answer& answer) {
  throw NumericalError(
      "the logits for token {} of the answer to {} hold a NaN or an infinity. `upcast eval` on the same text "
      "names the layer where that begins",
      answer.ids.size() + 1, job.broadcast(prompt));
}

// A template may render earlier turns differently once another follows, so each turn is a new prompt.
void chat(Generator generator, Prompts* text) {
  dist::Job& job = generator.walker.platform.job;
  std::optional<Dialogue> dialogue;
  if (text) {
    dialogue.emplace(*text);
    generator.after_step = [&](const std::vector<Answer>& answers) { dialogue->stream(answers.front()); };
  }
  for (int64_t turn = 0;; ++turn) {
    std::vector<Ids> prompts;
    {
      const dist::Job::LongWork patience(job, "waiting for a message");
      prompts = share_prompts(job, dialogue ? dialogue->ask() : prompts);
    }
    if (prompts.empty()) return;
    const Answer answer = generator.answer(generator.walker.model.adapter(), prompts, turn).front();
    if (dialogue) dialogue->finish(answer, generator.endings);
    if (answer.finish == Finish::not_finite) fail_on_logits(job, "this message", answer);
  }
}

}  // namespace upcast
