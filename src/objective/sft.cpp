#include "src/objective/sft.h"

#include "src/objective/parts.h"
#include "src/pass/transfer.h"

namespace upcast {
namespace {

class Sft : public Objective {
 public:
  explicit Sft(at::Tensor stop_tokens) : stop_tokens_(std::move(stop_tokens)) {}

  std::vector<std::string> sum_names() const override { return {"correct", "ends", "correct_ends"}; }
  double denominator(const BatchCounts& counts) const override {
    return static_cast<double>(counts.supervised);
  }
  bool sums_values() const override { return true; }

  at::Tensor add(const MicroBatch& batch, const ReadoutValues& readout, const WholeBatch& whole,
                 const DeviceSums& sums) const override {
    sums.at(kLoss).add_(readout.values.sum(at::kDouble));
    if (whole.notes.defined() && readout.values.numel() > 0)
      write_notes(batch, Parts(batch, readout.values.device()).sums(readout.values).sum(0), whole.notes);
    if (!readout.predicted.defined()) return {};
    sums.at("correct").add_(readout.predicted.sum());
    if (!stop_tokens_.defined()) return {};
    const at::Tensor is_end = batch.targets.unsqueeze(1).eq(stop_tokens_).any(1);
    sums.at("ends").add_(is_end.sum());
    sums.at("correct_ends").add_(is_end.logical_and(readout.predicted).sum());
    return {};
  }

  Metrics metrics(const Sums& sums, const BatchCounts& counts, bool evaluates) const override {
    if (!evaluates) return {};
    Metrics metrics = {{kTokenAccuracy, sums.at("correct") / denominator(counts)}};
    if (sums.at("ends") > 0)
      metrics.emplace_back(kEndTokenAccuracy, sums.at("correct_ends") / sums.at("ends"));
    return metrics;
  }

 private:
  at::Tensor stop_tokens_;  // int64, on the device; undefined if there is none
};

}  // namespace

std::unique_ptr<Objective> make_sft(at::Device device, std::span<const int64_t> stop_tokens) {
  return std::make_unique<Sft>(stop_tokens.empty() ? at::Tensor() : to_device(device, stop_tokens));
}

}  // namespace upcast
