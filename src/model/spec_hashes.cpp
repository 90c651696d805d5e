#include "src/model/spec_hashes.h"

#include <fmt/ranges.h>

#include "src/support/hash.h"

namespace upcast {

// Four digits, since another maths library may round a frequency's last bit otherwise.
std::map<std::string, std::string> spec_hashes(const ModelSpec& spec) {
  std::map<std::string, std::string> aspects = {
      {"sizes",
       fmt::format("{} {} {} {} {}", spec.vocabulary, spec.hidden, spec.heads, spec.kv_heads, spec.head_dim)},
      {"activation", std::to_string(static_cast<int>(spec.activation))},
      {"norm", fmt::format("{:.3e} {}", spec.norm.eps, spec.norm.gain_offset)},
      {"scales",
       fmt::format("{:.3e} {:.3e} {:.3e}", spec.embedding_scale, spec.head_input_scale, spec.logit_softcap)},
      {"positions", fmt::format("{} {}", spec.relative_buckets, spec.relative_max_distance)}};
  for (const StackSpec* stack : spec.stacks()) {
    for (const BlockSpec& block : stack->blocks) {
      for (const SublayerSpec& sublayer : block.sublayers) {
        if (const auto* experts = std::get_if<ExpertsSpec>(&sublayer.branch))
          aspects["routing"] +=
              fmt::format("{} {} {};", experts->count, experts->chosen, experts->renormalise);
        const auto* layer = std::get_if<AttentionLayerSpec>(&sublayer.branch);
        if (layer == nullptr) continue;
        aspects["attention"] += fmt::format("{:.3e} {} {:.3e};", layer->scale, layer->window, layer->softcap);
        if (!layer->rope) continue;
        const RopeSpec& rope = spec.ropes[*layer->rope];
        aspects["rope"] += fmt::format("{:.3e} {:.3e};", rope.magnitude, fmt::join(rope.frequencies, " "));
      }
    }
  }
  for (auto& [name, text] : aspects) text = hash_hex(text);
  return aspects;
}

}  // namespace upcast
