// The generation_config.json of a run's outputs, which says where generate() stops.
#pragma once

#include <span>

#include "src/data/prepare.h"
#include "src/support/json.h"

namespace upcast {

class GenerationConfig {
 public:
  // Starts from the file in the run's checkpoint, or else the starting adapter's, or else the model's.
  GenerationConfig(const Config& config, const ModelFolders& folders, const KeptText& kept);

  // Puts new ids first in eos_token_id. The old ones stay, because the base may still produce them.
  void add_stop_tokens(std::span<const int64_t> ids);
  // Moves `id` to the front of eos_token_id, for tools that read only the first stop token.
  void set_end_token(int64_t id);
  void set_pad_token(int64_t id);

  std::vector<int64_t> stop_tokens() const;
  // The file's text, byte for byte the original if nothing changed. Unset if the model has
  // none and needs none.
  const std::optional<std::string>& text() const { return text_; }

 private:
  void set(const char* key, const Json& value);

  std::optional<std::string> text_;
  Json settings_ = Json::object();
};

}  // namespace upcast
