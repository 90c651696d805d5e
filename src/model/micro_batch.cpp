#include "src/model/micro_batch.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "kernels/random.h"

namespace upcast {

at::Tensor stage_on(at::Device device, const at::Tensor& host) {
  return (device.is_cuda() ? host.pin_memory() : host).to(device, host.scalar_type(), /*non_blocking=*/true);
}

at::Tensor stage_on(at::Device device, std::span<const int64_t> values) {
  return stage_on(device, at::tensor(at::IntArrayRef(values.data(), values.size())));
}

struct Packer::Builder {
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> keys;
  std::vector<int64_t> examples;
  std::vector<int64_t> offsets = {0};

  void add(int64_t example, std::span<const int32_t> tokens) {
    for (int64_t position = 0; position < std::ssize(tokens); ++position) {
      ids.push_back(tokens[position]);
      positions.push_back(position);
      keys.push_back(static_cast<int64_t>(kernels::random_bits(kernels::random_bits(0, example), position)));
      examples.push_back(example);
    }
    offsets.push_back(std::ssize(ids));
  }
};

Packer::Packer(const ModelSpec& spec, at::Device device) : spec_(&spec), device_(device) {
  for (const RopeSpec& rope : spec.ropes)
    frequencies_.push_back(stage_on(device, at::tensor(rope.frequencies)));
}

Tokens Packer::finish(const Builder& builder) const {
  Tokens tokens{.ids = stage_on(device_, builder.ids),
                .positions = stage_on(device_, builder.positions),
                .segments = {builder.offsets, stage_on(device_, at::tensor(builder.offsets).to(at::kInt)),
                             *std::ranges::max_element(builder.positions) + 1},
                .rows = {stage_on(device_, builder.keys), at::tensor(builder.examples)}};
  for (size_t rope = 0; rope < frequencies_.size(); ++rope) {
    const at::Tensor angles = tokens.positions.to(at::kFloat).outer(frequencies_[rope]);
    const float magnitude = spec_->ropes[rope].magnitude;
    tokens.rotations.push_back({angles.cos() * magnitude, angles.sin() * magnitude});
  }
  return tokens;
}

MicroBatch Packer::pack(std::span<const ExampleView> examples) const {
  Builder encoder;
  Builder decoder;
  std::vector<int64_t> supervised;
  std::vector<int64_t> targets;
  for (const ExampleView& example : examples) {
    // Position t of the decoder predicts labels[t].
    const std::span<const int32_t> labels = spec_->encoder ? example.labels : example.labels.subspan(1);
    for (int64_t position = 0; position < std::ssize(labels); ++position) {
      if (labels[position] < 0) continue;
      supervised.push_back(decoder.offsets.back() + position);
      targets.push_back(labels[position]);
    }
    if (!spec_->encoder) {
      decoder.add(example.index, example.ids);
      continue;
    }
    encoder.add(example.index, example.ids);
    std::vector<int32_t> shifted = {static_cast<int32_t>(spec_->decoder_start_token)};
    for (const int32_t label : labels.first(labels.size() - 1)) {
      shifted.push_back(label < 0 ? static_cast<int32_t>(spec_->decoder_pad_token) : label);
    }
    decoder.add(example.index, shifted);
  }

  MicroBatch batch{.decoder = finish(decoder),
                   .supervised = stage_on(device_, supervised),
                   .targets = stage_on(device_, targets)};
  if (spec_->encoder) batch.encoder = finish(encoder);
  batch.supervised_rows = {batch.decoder.rows.keys.index_select(0, batch.supervised),
                           batch.decoder.rows.examples.index_select(0, at::tensor(supervised))};
  return batch;
}

}  // namespace upcast
