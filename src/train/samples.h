// generate.samples: the model's answers to a few prompts, at each evaluation.
#pragma once

#include "src/data/prompts.h"
#include "src/generate/generator.h"
#include "src/report/run_log.h"

namespace upcast {

class Samples {
 public:
  // Collective. Reads the prompts, so that a fault in them is found before training.
  Samples(dist::Job& job, const Config& config, const ModelFacts& facts, const PreparedData& data);

  const Endings& endings() const { return endings_; }
  // Collective. Nothing if the generator was asked to stop. The texts are on rank 0 only.
  std::optional<std::vector<Sample>> take(const Generator& generator, const AdapterSet& set) const;

 private:
  Endings endings_;
  std::unique_ptr<Prompts> text_;  // on rank 0, like the next
  std::vector<Prompt> prompts_;
  std::vector<Ids> ids_;
};

}  // namespace upcast
