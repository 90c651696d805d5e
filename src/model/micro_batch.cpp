#include "src/model/micro_batch.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "kernels/random.h"
#include "src/pass/transfer.h"

namespace upcast {

struct Packer::Columns {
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
  for (const RopeSpec& rope : spec.ropes) {
    std::vector<float> both = rope.frequencies;
    both.insert(both.end(), rope.long_frequencies.begin(), rope.long_frequencies.end());
    frequencies_.push_back(to_device(device, at::tensor(both)).view({-1, std::ssize(rope.frequencies)}));
  }
}

// transformers takes the long frequencies for a whole batch once its longest example needs them. Here each
// example decides for itself, so that the result does not depend on what it is packed with.
kernels::Rotation Packer::rotation(size_t rope, const Columns& columns, const at::Tensor& positions) const {
  const RopeSpec& spec = spec_->ropes[rope];
  at::Tensor frequencies = frequencies_[rope];
  if (!spec.long_frequencies.empty()) {
    std::vector<int64_t> is_long;
    for (size_t next = 1; next < columns.offsets.size(); ++next)
      is_long.resize(columns.offsets[next],
                     columns.offsets[next] - columns.offsets[next - 1] > spec.trained_length);
    frequencies = frequencies.index_select(0, to_device(device_, is_long));
  }
  const at::Tensor place = positions.to(at::kFloat).unsqueeze(1);
  const at::Tensor angles = place * frequencies;
  kernels::Rotation turn{angles.cos() * spec.magnitude, angles.sin() * spec.magnitude};
  if (spec.growth == 0) return turn;
  const at::Tensor grown = (place / spec.trained_length).floor().log1p() * spec.growth + 1;
  return {turn.cos * grown, turn.sin * grown};
}

Tokens Packer::finish(const Columns& columns) const {
  Tokens tokens{.ids = to_device(device_, columns.ids),
                .positions = to_device(device_, columns.positions),
                .segments = {columns.offsets, to_device(device_, at::tensor(columns.offsets).to(at::kInt)),
                             *std::ranges::max_element(columns.positions) + 1},
                .rows = {to_device(device_, columns.keys), at::tensor(columns.examples)}};
  for (size_t rope = 0; rope < frequencies_.size(); ++rope)
    tokens.rotations.push_back(rotation(rope, columns, tokens.positions));
  return tokens;
}

MicroBatch Packer::pack(std::span<const ExampleView> examples) const {
  Columns encoder;
  Columns decoder;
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
                   .supervised = to_device(device_, supervised),
                   .targets = to_device(device_, targets)};
  if (spec_->encoder) batch.encoder = finish(encoder);
  batch.supervised_rows = {batch.decoder.rows.keys.index_select(0, batch.supervised),
                           batch.decoder.rows.examples.index_select(0, at::tensor(supervised))};
  return batch;
}

}  // namespace upcast
