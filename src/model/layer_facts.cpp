#include "src/model/layer_facts.h"

#include "src/support/hash.h"

namespace upcast {

void LayerFacts::describe(const std::string& aspect, const std::string& text) {
  aspects_[aspect] += text + ";";
}

void LayerFacts::describe_distinct(const std::string& aspect, const std::string& text) {
  if (!distinct_.emplace(aspect, text).second) return;
  std::string& all = aspects_[aspect];
  all += (all.empty() ? "" : ";") + text;
}

std::map<std::string, std::string> LayerFacts::hashes() const {
  std::map<std::string, std::string> hashes;
  for (const auto& [aspect, text] : aspects_) hashes[aspect] = hash_hex(text);
  return hashes;
}

int64_t LayerFacts::add_counters(int64_t size, Summarise summarise) {
  counted_.push_back({counters_, size, std::move(summarise)});
  return std::exchange(counters_, counters_ + size);
}

Metrics LayerFacts::metrics(std::span<const double> sums) const {
  Metrics means;
  std::map<std::string, int> layers;
  for (const Counted& layer : counted_) {
    for (const auto& [name, value] : layer.summarise(sums.subspan(layer.offset, layer.size))) {
      if (layers[name]++ == 0) means.emplace_back(name, 0);
      std::ranges::find(means, name, &Metrics::value_type::first)->second += value;
    }
  }
  for (auto& [name, sum] : means) sum /= layers[name];
  return means;
}

}  // namespace upcast
