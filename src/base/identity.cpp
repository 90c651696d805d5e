#include "src/base/identity.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "src/base/projection_facts.h"
#include "src/base/saved_base.h"
#include "src/support/hash.h"
#include "src/support/signals.h"

namespace upcast {
namespace {

// The sum of the hashes of all pieces, which does not depend on who hashed which.
std::string hash_weights(dist::Job& job, const TensorSource& source) {
  constexpr int64_t kPieceBytes = 8 << 20;
  std::vector<std::pair<const TensorInfo*, int64_t>> pieces;
  for (const TensorInfo& tensor : source.tensors()) {
    for (int64_t offset = 0; offset < tensor.bytes(); offset += kPieceBytes)
      pieces.emplace_back(&tensor, offset);
  }
  const auto share = [&](int64_t rank) { return std::ssize(pieces) * rank / job.size(); };
  std::atomic<uint64_t> mine = 0;
  at::parallel_for(share(job.rank()), share(job.rank() + 1), 1, [&](int64_t first, int64_t end) {
    std::vector<std::byte> bytes;
    for (const auto& [tensor, offset] : std::span(pieces).subspan(first, end - first)) {
      obey_stop_signal();
      bytes.resize(std::min(kPieceBytes, tensor->bytes() - offset));
      source.read(tensor->name, offset, bytes);
      mine += Hasher().add(tensor->name).add(offset).add_bytes(bytes).digest();
    }
  });
  uint64_t sum = 0;
  for (const std::string& part : job.all_gather(std::to_string(mine))) sum += std::stoull(part);
  return fmt::format("{:016x}", sum);
}

// Some of the tables and norms, which quantised models keep in 16 bits, and some of the smaller projections.
// Experts are left out, because their names depend on how they were saved.
std::vector<const Weight*> weights_to_sample(const BaseLayout& layout) {
  constexpr int64_t kLargestProjection = int64_t{1} << 25;  // it is read whole
  constexpr std::array<size_t, 3> kMost = {8, 8, 16};
  std::array<std::map<std::string, const Weight*>, 3> kinds;
  for (const Weight& weight : layout.weights()) {
    const WeightRequest& request = weight.request;
    if (is_expert(request)) continue;
    const bool is_projection = request.role == WeightRole::projection;
    if (is_projection && c10::multiply_integers(request.shape) > kLargestProjection) continue;
    kinds[is_projection ? 0 : request.shape.size() == 2 ? 1 : 2].emplace(request.name, &weight);
  }
  std::vector<const Weight*> chosen;
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    const size_t stride = kinds[kind].size() / kMost[kind] + 1;
    for (size_t i = 0; const auto& entry : kinds[kind]) {
      if (i++ % stride == 0) chosen.push_back(entry.second);
    }
  }
  return chosen;
}

BaseIdentity::Sample sample_of(const BaseLayout& layout, const Weight& weight) {
  constexpr int64_t kValues = 32;
  WeightRequest request = weight.request;
  if (request.role != WeightRole::projection && request.shape.size() == 2) {
    request.first_row = request.shape[0] / 4;  // a table's first and last rows may never have been trained
    request.row_count = 1;
  }
  const at::Tensor values = layout.read(request);
  BaseIdentity::Sample sample{.quantised = weight.stored->format.quantised()};
  const int64_t count = std::min(kValues, values.numel());
  for (int64_t i = 0; i < count; ++i)
    sample.values.push_back(
        values.const_data_ptr<float>()[i * (values.numel() - 1) / std::max<int64_t>(count - 1, 1)]);
  return sample;
}

bool differ_by_rounding(const BaseIdentity::Sample& first, const BaseIdentity::Sample& second) {
  constexpr double kHalfStep = 1.2 / 256;  // of bf16, with room for fp16's on the other side
  constexpr double kSubnormal = 1e-7;
  constexpr double kQuantisationNoise = 0.35;  // NF4's is about 0.1, and a sample is small
  if (first.values.size() != second.values.size()) return false;
  double squares = 0;
  double error_squares = 0;
  bool each_is_near = true;
  for (size_t i = 0; i < first.values.size(); ++i) {
    const double value = first.values[i];
    const double error = value - second.values[i];
    squares += value * value;
    error_squares += error * error;
    each_is_near &= std::abs(error) <= kHalfStep * std::abs(value) + kSubnormal;
  }
  const bool quantised = first.quantised || second.quantised;
  return each_is_near || (quantised && std::sqrt(error_squares) <= kQuantisationNoise * std::sqrt(squares));
}

}  // namespace

Json BaseIdentity::json() const {
  Json sampled_values = Json::object();
  for (const auto& [name, sample] : samples) {
    std::string bits;
    for (const float value : sample.values) bits += fmt::format("{:08x}", std::bit_cast<uint32_t>(value));
    sampled_values[name] = {{"quantised", sample.quantised}, {"fp32", bits}};
  }
  return {{"sampled", sampled},
          {"weights", weights},
          {"formats", formats},
          {"settings", settings},
          {"samples", sampled_values}};
}

BaseIdentity BaseIdentity::from_json(const Json& json) {
  BaseIdentity identity{json.at("sampled"), json.at("weights"), json.at("formats"),
                        json.at("settings").get<std::map<std::string, std::string>>()};
  for (const auto& [name, entry] : json.at("samples").items()) {
    Sample& sample = identity.samples[name] = {.quantised = entry.at("quantised")};
    const std::string bits = entry.at("fp32");
    for (size_t at = 0; at < bits.size(); at += 8) {
      const auto word = static_cast<uint32_t>(std::strtoul(bits.substr(at, 8).c_str(), nullptr, 16));
      sample.values.push_back(std::bit_cast<float>(word));
    }
  }
  return identity;
}

BaseIdentity identify_base(dist::Job& job, const BaseLayout& layout, std::string sampled) {
  const BaseSource& source = layout.source();
  if (source.saved()) return {std::move(sampled), source.saved()->weights_hash()};

  BaseIdentity identity{std::move(sampled), hash_weights(job, source.tensors())};
  if (job.rank() == 0) {
    Hasher formats;
    for (const TensorInfo& tensor : source.tensors().tensors())
      formats.add(tensor.name).add(dtype_name(tensor.dtype));
    identity.formats = formats.hex();

    for (const Weight* weight : weights_to_sample(layout))
      identity.samples[weight->request.name] = sample_of(layout, *weight);
  }
  return BaseIdentity::from_json(Json::parse(job.broadcast(identity.json().dump())));
}

Likeness compare_bases(const BaseIdentity& first, const BaseIdentity& second) {
  const bool both_hashed = !first.weights.empty() && !second.weights.empty();
  if (first.sampled == second.sampled)
    return both_hashed && first.weights != second.weights ? Likeness::other : Likeness::same;

  for (const auto& [key, hash] : first.settings) {
    const auto other = second.settings.find(key);
    if (other != second.settings.end() && other->second != hash) return Likeness::other;
  }
  if (first.formats.empty() || second.formats.empty()) return Likeness::other;
  if (first.formats == second.formats)
    return first.weights == second.weights ? Likeness::equivalent : Likeness::other;

  size_t compared = 0;
  for (const auto& [name, sample] : first.samples) {
    const auto other = second.samples.find(name);
    if (other == second.samples.end()) continue;
    if (!differ_by_rounding(sample, other->second)) return Likeness::other;
    ++compared;
  }
  return 2 * compared > first.samples.size() ? Likeness::equivalent : Likeness::other;
}

}  // namespace upcast
