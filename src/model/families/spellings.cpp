#include "src/model/families/spellings.h"

#include <utility>

namespace upcast {
namespace {

Json rope_type(const Json& rope) {
  return value_of(rope, states(rope, "rope_type") ? "rope_type" : "type");
}

// `rope` takes the keys of `scaling`, which is another spelling of it.
void overlay(Json& rope, const Json& scaling) {
  rope.update(scaling);
  if (const Json type = rope_type(scaling); !type.is_null()) rope["rope_type"] = type;
  correct(rope, "type", rope_type(rope));
}

}  // namespace

Json value_of(const Json& object, const std::string& key) {
  return object.contains(key) ? object[key] : Json();
}

bool states(const Json& object, const std::string& key) {
  return object.contains(key) && !object[key].is_null();
}

bool is_filled(const Json& value) {
  return value.is_object() && !value.empty();
}

void supply(Json& object, const std::string& key, Json value) {
  if (!value.is_null() && !states(object, key)) object[key] = std::move(value);
}

void supply_rope(Json& config, const Json& rope) {
  if (!is_filled(value_of(config, "rope_scaling"))) supply(config, "rope_parameters", rope);
}

void correct(Json& object, const std::string& key, Json value) {
  if (!value.is_null() && states(object, key)) object[key] = std::move(value);
}

void settle_synonyms(Json& config, std::span<const Synonym> synonyms) {
  for (const auto& [own, other, other_wins] : synonyms) {
    supply(config, own, value_of(config, other));
    if (other_wins) correct(config, own, value_of(config, other));
    correct(config, other, value_of(config, own));
  }
}

// transformers lets rope_scaling replace rope_parameters whole, and with it loses the model's theta.
void settle_rope(Json& config) {
  const Json parameters = value_of(config, "rope_parameters");
  const Json scaling = value_of(config, "rope_scaling");
  const bool both = is_filled(parameters) && is_filled(scaling);
  Json rope = is_filled(scaling) ? scaling : parameters;
  if (!is_filled(rope)) return;
  if (both) {
    for (const char* key : {"rope_theta", kRotaryShare}) supply(rope, key, value_of(config, key));
    for (const char* key : {"rope_theta", kRotaryShare}) supply(rope, key, value_of(parameters, key));
    if (rope_type(scaling).is_null() || rope_type(scaling) == rope_type(parameters)) {
      const Json scaled = std::exchange(rope, parameters);
      overlay(rope, scaled);
    } else if (rope_type(scaling) == "yarn" || rope_type(scaling) == "llama3") {
      supply(rope, kTrainedLength, value_of(parameters, kTrainedLength));
    }
  }
  correct(rope, "type", rope_type(rope));
  correct(rope, kTrainedLength, value_of(config, kTrainedLength));
  if (rope_type(rope) == "yarn" || rope_type(rope) == "llama3")
    supply(rope, kTrainedLength, value_of(config, kTrainedLength));
  for (const char* key : {"rope_theta", kRotaryShare}) correct(config, key, value_of(rope, key));
  if (is_filled(parameters)) config["rope_parameters"] = rope;
  if (!is_filled(scaling)) return;
  config["rope_scaling"] = rope;
  supply(config, "rope_theta", value_of(rope, "rope_theta"));  // where transformers 4 looks
}

void settle_layered_rope(Json& config) {
  const Json parameters = value_of(config, "rope_parameters");
  Json full = value_of(parameters, "full_attention");
  if (!full.is_object()) full = Json::object();
  const Json scaling = value_of(config, "rope_scaling");
  if (is_filled(scaling)) overlay(full, scaling);
  if (rope_type(full) == "yarn" || rope_type(full) == "llama3") {
    supply(full, kTrainedLength, value_of(config, kTrainedLength));
    correct(config, kTrainedLength, value_of(full, kTrainedLength));
  }
  if (is_filled(scaling)) config["rope_scaling"] = full;
  if (parameters.is_object() && !full.empty()) config["rope_parameters"]["full_attention"] = full;
  correct(config, "rope_theta", value_of(full, "rope_theta"));
  correct(config, "rope_local_base_freq", value_of(value_of(parameters, "sliding_attention"), "rope_theta"));
}

}  // namespace upcast
