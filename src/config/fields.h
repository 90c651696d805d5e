// The types of config keys. A Field reads and writes one member of a Config, which must outlive the Field.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "src/config/config.h"
#include "src/config/given.h"

namespace upcast {

struct Field {
  using Get = std::function<Json()>;
  using Set = std::function<bool(const Given&)>;

  std::string type;  // completes "must be ..."
  Get get;
  // False if the value is not of `type`. May throw InputError to say more.
  Set set;
  std::vector<std::string> words;  // the valid choices, for "did you mean"
  bool is_map = false;             // whose entries can be overridden one by one
  bool takes_null = false;         // otherwise null asks for the default
  Json shape;                      // the JSON Schema of its values, without null. Every key needs one
};

namespace fields {

enum class Range { not_negative, positive, below_one };

// Any other type of key, with a shape of shapes.h.
Field shaped(Json shape, std::string type, Field::Get get, Field::Set set,
             std::vector<std::string> words = {});

Field boolean(bool& value);
Field boolean_or_auto(std::optional<bool>& value);
Field integer(int64_t& value, int64_t minimum, int64_t maximum = std::numeric_limits<int32_t>::max());
// At least 1. `word` spells the unset value, which is otherwise null.
Field count(std::optional<int64_t>& value, const std::string& word = "");
Field number(double& value, Range range);
Field numbers(std::vector<double>& value);
// A whole number of steps, or a fraction of all the steps.
Field steps(double& value, Range range);
Field steps(std::optional<double>& value);
Field limit(double& value);  // null or 0: none
Field betas(std::pair<double, double>& value);
Field duration(std::chrono::milliseconds& value);
Field duration(std::optional<std::chrono::milliseconds>& value);

Field text(std::string& value);
Field optional_text(std::string& value);  // null when empty
Field tokens(std::vector<NewToken>& value);
Field texts(std::vector<std::string>& value);
Field name_set(std::vector<std::string>& value);  // sorted, without repeats
Field text_map(std::map<std::string, std::string>& value);
Field json_object(std::string& value);

Field path(fs::path& value);
Field path(std::optional<fs::path>& value);
Field folder_or_hub_id(std::string& value);
Field files(std::vector<std::string>& value);

Field modules(ModuleSelector& value, bool offer_all_linear);
Field index_set(std::vector<int64_t>& value);
Field rank_pattern(std::vector<std::pair<std::string, int64_t>>& value);
Field alpha_pattern(std::vector<std::pair<std::string, double>>& value);
Field factors(std::vector<std::pair<std::string, double>>& value);
Field token_indices(TokenIndices& value);
Field loss_types(std::vector<LossType>& value);
Field trackers(std::vector<Tracker>& value);
Field shard_size(ShardSize& value);
Field checkpoint_choice(CheckpointChoice& value);
Field sweep();  // only describes the key. Its entries become the members' own values (sweep.h)

// An enum-like field: `get` and `set` exchange an index into `words`.
Field choice(const std::vector<std::string>& words, const std::function<size_t()>& get,
             const std::function<void(size_t)>& set);

}  // namespace fields
}  // namespace upcast
