// The text side of generation: prompts as ids, and answers as text. One process owns it, and hands the ids to
// the others. Faults in the user's files or messages are thrown as InputError, with their place.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/data/prepare.h"

namespace upcast {

struct Prompt {
  std::vector<int32_t> ids;             // never empty. For an encoder-decoder, the source
  std::optional<std::string> text;      // for a reader, without a template's markup. It needs a tokenizer
  std::vector<int32_t> expected_ids;    // the record's own answer, with its end token. Empty if it has none
  std::optional<std::string> expected;  // the same as text, if there is also a tokenizer
  std::string origin;                   // "FILE:LINE"
};

struct ChatMessage {
  std::string role;  // system, user or assistant
  std::string content;
};

class Prompts {
 public:
  // `data` may be of any DataParts. This returns at once, and the tokenizer loads in the background, so
  // construct it before other slow work.
  Prompts(const Config& config, const ModelFacts& facts, const PreparedData& data);
  ~Prompts();

  // The calls below read() need one.
  bool has_tokenizer() const;

  // One prompt for each record of generate.prompts, or else of data.eval, in the files' order, and at least
  // one. With `most`, only the first so many, from each source in turn. A prompt may fill the model's
  // context, but not pass it.
  std::vector<Prompt> read(std::optional<int64_t> most = std::nullopt);

  // False for an encoder-decoder, and for a tokenizer without a chat template. encode() then takes the last
  // message alone, as plain text, after any system message.
  bool takes_dialogues();
  // With the generation prompt. After an InputError, such as for passing the context, it can be called again.
  std::vector<int32_t> encode(std::span<const ChatMessage> messages);

  // Without special tokens. A stop signal does not interrupt this, so a run can still save itself afterwards.
  std::vector<std::string> decode(std::span<const std::vector<int32_t>> answers);
  // For an answer that is being streamed: the text of `ids` beyond `shown`, which starts empty and is brought
  // up to date. Until `is_finished`, a character that lacks some of its bytes is held back.
  std::string decode_more(const std::vector<int32_t>& ids, std::string& shown, bool is_finished = false);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace upcast
