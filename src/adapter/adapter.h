// An adapter: its settings, which modules they select, and its parameters. A model fills it while it is
// built.
#pragma once

#include <functional>
#include <string>

#include "src/adapter/parameters.h"
#include "src/adapter/targets.h"
#include "src/config/config.h"

namespace upcast {

struct LoraModule {
  std::string target;  // what rank_pattern and alpha_pattern match
  const Parameter* a = nullptr;
  const Parameter* b = nullptr;
  const Parameter* bias = nullptr;
};

struct Adapter {
  explicit Adapter(const AdapterConfig& settings) : config(settings), targets(settings) {}

  bool plain_lora() const { return config.type == AdapterType::lora && !config.use_dora; }

  AdapterConfig config;
  Targets targets;
  Parameters parameters;
  std::vector<LoraModule> loras;  // each pair of factors among them
  int64_t widest_rank = 0;        // the most ranks that the LoRAs of one fused projection have together
};

// A linear module, as an adapter sees it.
struct LinearShape {
  std::string module;
  std::string target;  // what rank_pattern and alpha_pattern match: the module, or its targeted parameter
  int64_t in = 0;
  int64_t out = 0;
  std::function<at::Tensor()> read_weight;  // fp32 [out, in] on the host, for starting values
};

}  // namespace upcast
