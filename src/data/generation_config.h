// The generation_config.json of a run's outputs, which says where generate() stops.
#pragma once

#include <span>

#include "src/data/prepare.h"
#include "src/support/json.h"

namespace upcast {

class GenerationConfig {
 public:
  // The one that the run has kept, or else the starting adapter's, or else the model's.
  GenerationConfig(const Config& config, const ModelFolders& folders, const KeptText& kept);

  // Those that are new go first. The others stay, because the base may still produce them.
  void add_stop_tokens(std::span<const int64_t> ids);
  // Makes it the first stop token, which is the one for consumers that take only one.
  void set_end_token(int64_t id);
  void set_pad_token(int64_t id);

  std::vector<int64_t> stop_tokens() const;
  // Empty if the model has no such file and needs none. Unchanged, it keeps its bytes.
  const std::optional<std::string>& text() const { return text_; }

 private:
  void set(const char* key, const Json& value);

  std::optional<std::string> text_;
  Json settings_ = Json::object();
};

}  // namespace upcast
