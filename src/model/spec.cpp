#include "src/model/spec.h"

namespace upcast {

std::vector<const StackSpec*> ModelSpec::stacks() const {
  if (encoder) return {&*encoder, &decoder};
  return {&decoder};
}

int64_t ModelSpec::experts() const {
  for (const BlockSpec& block : decoder.blocks) {
    if (const auto* layer = std::get_if<ExpertsSpec>(&block.sublayers.back().branch)) return layer->count;
  }
  return 0;
}

int64_t block_weights(const ModelSpec& spec, const BlockSpec& block) {
  int64_t columns = 0;
  for (const SublayerSpec& sublayer : block.sublayers) {
    if (const auto* dense = std::get_if<FeedForwardSpec>(&sublayer.branch)) {
      columns += (std::ssize(dense->inputs) + 1) * dense->width;
    } else if (const auto* experts = std::get_if<ExpertsSpec>(&sublayer.branch)) {
      columns += 3 * experts->width * experts->count;
    } else {
      columns += 2 * (spec.heads + spec.kv_heads) * spec.head_dim;
    }
  }
  return columns * spec.hidden;
}

}  // namespace upcast
