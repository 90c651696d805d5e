#include "src/model/families/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "src/model/families/spellings.h"

namespace upcast {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Llama 3's scaling: long wavelengths are stretched by the factor, short ones kept,
// and those between blended.
void apply_llama3(const HfConfig& rope, double trained_length, RopeSpec& spec) {
  const double factor = rope.number("factor");
  const double low = rope.number("low_freq_factor");
  const double high = rope.number("high_freq_factor");
  for (float& frequency : spec.frequencies) {
    const double turns = trained_length * frequency / kTurn;
    const double kept = high > low ? std::clamp((turns - low) / (high - low), 0.0, 1.0) : double(turns > low);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

// YaRN: like Llama 3's scaling, but the blend is linear in the channel's index, and the attention scores are
// scaled up to make up for the longer context.
void apply_yarn(const HfConfig& rope, double trained_length, double length, RopeSpec& spec) {
  const double factor = rope.number("factor", length / trained_length);
  const auto pairs = static_cast<double>(spec.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(trained_length / (turns * kTurn)) / std::log(rope.number("rope_theta"));
  };
  const auto nonzero_or = [&](const char* key, double fallback) {
    return rope.number(key, 0) != 0 ? rope.number(key) : fallback;
  };
  double first = pair_that_turns(nonzero_or("beta_fast", 32));
  double last = pair_that_turns(nonzero_or("beta_slow", 1));
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double span = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < spec.frequencies.size(); ++pair) {
    const double stretched = std::clamp((static_cast<double>(pair) - first) / span, 0.0, 1.0);
    spec.frequencies[pair] =
        static_cast<float>(spec.frequencies[pair] * (1 - stretched + stretched / factor));
  }

  const auto sharpening = [&](double weight) { return yarn_sharpening(factor, weight); };
  const double weight = rope.number("mscale", 0);
  const double all_dim = rope.number("mscale_all_dim", 0);
  const double implied =
      weight != 0 && all_dim != 0 ? sharpening(weight) / sharpening(all_dim) : sharpening(1);
  spec.magnitude = static_cast<float>(rope.number("attention_factor", implied));
}

// LongRoPE has a divisor for each frequency: one set for examples up to the trained length, and one beyond.
void apply_longrope(const HfConfig& rope, double trained_length, double length, RopeSpec& spec) {
  const auto divided = [&, plain = spec.frequencies](const char* key) {
    const Json divisors = value_of(rope.json(), key);
    const auto is_divisor = [](const Json& divisor) { return divisor.is_number() && divisor > 0; };
    if (!divisors.is_array() || divisors.size() != plain.size() ||
        !std::all_of(divisors.begin(), divisors.end(), is_divisor)) {
      rope.refuse(key, fmt::format("it must be a list of {} positive numbers", plain.size()));
    }
    std::vector<float> frequencies = plain;
    for (size_t pair = 0; pair < plain.size(); ++pair) frequencies[pair] /= divisors[pair].get<float>();
    return frequencies;
  };
  if (trained_length < 2) rope.refuse(kTrainedLength, "it must be at least 2");
  spec.frequencies = divided("short_factor");
  spec.long_frequencies = divided("long_factor");
  spec.trained_length = static_cast<int64_t>(trained_length);
  const double factor = std::max(rope.number("factor", length / trained_length), 1.0);
  spec.magnitude = static_cast<float>(
      rope.number("attention_factor", std::sqrt(1 + std::log(factor) / std::log(trained_length))));
}

// Unlike partial RoPE, it has the frequencies and the pairs of a whole head, and stops the slower ones.
void apply_proportional(const HfConfig& rope, RopeSpec& spec) {
  const double share = rope.number(kRotaryShare, 1);
  if (share < 0 || share > 1) rope.refuse(kRotaryShare, "it must lie between 0 and 1");
  const auto turning = static_cast<size_t>(share * static_cast<double>(spec.frequencies.size()));
  for (size_t pair = 0; pair < spec.frequencies.size(); ++pair)
    spec.frequencies[pair] =
        pair < turning ? spec.frequencies[pair] / static_cast<float>(rope.number("factor", 1)) : 0;
}

int64_t rotary_channels(const HfConfig& config, const HfConfig& rope, int64_t head_dim, bool may_be_partial) {
  const double share = rope.number("partial_rotary_factor", 1);
  if (share == 1) return may_be_partial ? std::min(head_dim, config.size("rotary_dim", head_dim)) : head_dim;
  if (!may_be_partial || share > 1) rope.refuse("partial_rotary_factor", "this family turns whole heads");
  return static_cast<int64_t>(static_cast<double>(head_dim) * share);
}

}  // namespace

Json rope_parameters(const HfConfig& config, double default_theta, double default_share) {
  Json parameters = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {  // the later one wins
    if (!config.has(key)) continue;
    if (!config.json()[key].is_object()) config.refuse(key, "it must be an object");
    if (!config.json()[key].empty()) parameters = config.json()[key];
  }
  parameters.emplace("rope_theta", config.number("rope_theta", default_theta));
  parameters.emplace("partial_rotary_factor", config.number("partial_rotary_factor", default_share));
  return parameters;
}

RopeSpec make_rope(const HfConfig& config, const Json& parameters, int64_t head_dim, bool may_be_partial) {
  const HfConfig rope(parameters);
  const std::string type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  const int64_t channels =
      type == "proportional" ? head_dim : rotary_channels(config, rope, head_dim, may_be_partial);
  if (channels < 2 || channels % 2 != 0) config.refuse("head_dim", "RoPE needs an even number of channels");
  const auto theta = static_cast<float>(rope.number("rope_theta"));
  if (theta <= 0) rope.refuse("rope_theta", "it must be positive");
  if (rope.number("factor", 1) <= 0) rope.refuse("factor", "RoPE's factor must be positive");

  // In fp32, like transformers: at position 100,000 even the last bit of a frequency
  // changes the angle noticeably.
  RopeSpec spec;
  for (int64_t channel = 0; channel < channels; channel += 2) {
    spec.frequencies.push_back(1.0F /
                               std::pow(theta, static_cast<float>(channel) / static_cast<float>(channels)));
  }

  const auto length = [&] { return config.number("max_position_embeddings"); };
  const auto trained_length = [&] {
    const char* key = "original_max_position_embeddings";
    if (config.has(key)) return config.number(key);
    return rope.has(key) ? rope.number(key) : length();
  };
  if (type == "linear") {
    for (float& frequency : spec.frequencies) frequency /= static_cast<float>(rope.number("factor"));
  } else if (type == "llama3") {
    apply_llama3(rope, trained_length(), spec);
  } else if (type == "yarn") {
    apply_yarn(rope, trained_length(), rope.has("factor") ? 0 : length(), spec);
  } else if (type == "longrope") {
    apply_longrope(rope, trained_length(), length(), spec);
  } else if (type == "proportional") {
    apply_proportional(rope, spec);
  } else if (type != "default") {
    rope.refuse(
        type_key,
        "the supported kinds of rope_scaling are default, linear, llama3, yarn, longrope and proportional");
  }
  return spec;
}

Json rope_of_layer_type(const HfConfig& config, const std::string& layer_type, double theta) {
  Json rope = Json::object();
  const auto take = [&](const Json& more) {
    if (more.is_object()) rope.update(more);
  };
  take(value_of(value_of(config.json(), "rope_parameters"), layer_type));
  if (layer_type == "full_attention") take(value_of(config.json(), "rope_scaling"));
  rope.emplace("rope_theta", theta);
  return rope;
}

double yarn_sharpening(double factor, double mscale) {
  return factor <= 1 ? 1 : 1 + 0.1 * mscale * std::log(factor);
}

}  // namespace upcast
