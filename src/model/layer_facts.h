// What the rest of the program must know about a model's layers. Each layer notes its own facts while it is
// built, so no other code needs a list of the kinds of layer.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "kernels/kernels.h"
#include "src/support/metrics.h"

namespace upcast {

// What a layer keeps of each sequence from one step of generation to the next.
struct CacheShape {
  enum class Rows {
    tokens,          // a row for each of the decoder's, in the activation dtype
    encoder_tokens,  // likewise
    state,           // one, in fp32
  };
  Rows rows = Rows::tokens;
  int64_t window = 0;  // keeps only the last so many tokens. 0: all
  std::vector<int64_t> row;
};

class LayerFacts {
 public:
  // For the start-up check of a GPU's attention and recurrence kernels.
  kernels::MixerKinds mixer_kinds;
  // False once a layer mixes tokens by their rows, as a convolution or a recurrence does. A pair's second
  // answer then needs its own copy of the prompt.
  bool can_share_prompts = true;
  std::map<std::string, CacheShape> caches;  // by a name of the layer's choice

  // For estimates of time and traffic: an entry for each such layer.
  struct Attention {
    int64_t width = 0;  // of all the query heads
    int64_t window = 0;
  };
  struct Experts {
    int64_t count = 0;
    int64_t chosen = 0;
    int64_t row_width = 0;  // of an expert's input, and of its output
    int64_t weights = 0;    // of one expert
  };
  std::vector<Attention> attention;
  std::vector<Experts> experts;

  // The settings that change the result but not the weights, as text by aspect. Adapters store the hashes, so
  // an aspect's text must never change: use another name instead. Write floats with four digits, since
  // another maths library may round a last bit otherwise.
  void describe(const std::string& aspect, const std::string& text);           // once for each layer
  void describe_distinct(const std::string& aspect, const std::string& text);  // once for each distinct text
  std::map<std::string, std::string> hashes() const;

  // Reserves `size` counters in StagePass::counters, and returns their offset. In training they are summed
  // over the batch and the ranks, and `summarise` makes metrics of the sums.
  using Summarise = std::function<Metrics(std::span<const double> sums)>;
  int64_t add_counters(int64_t size, Summarise summarise);
  int64_t counters() const { return counters_; }
  // Each is the mean over the layers that report it.
  Metrics metrics(std::span<const double> sums) const;

 private:
  struct Counted {
    int64_t offset;
    int64_t size;
    Summarise summarise;
  };

  std::map<std::string, std::string> aspects_;
  std::set<std::pair<std::string, std::string>> distinct_;
  std::vector<Counted> counted_;
  int64_t counters_ = 0;
};

}  // namespace upcast
