#include "src/base/layout.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "src/base/codecs/codec.h"
#include "src/base/deciding_keys.h"
#include "src/base/weight_reader.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr int64_t kAlignment = 256;

std::vector<int64_t> shape_in(const WeightFormat& format, const WeightRequest& request) {
  return format.stored_shape(request.shape, request.transposed);
}

// What the files of a model are likely to hold, from its config alone.
StoredWeight assume_stored(const BaseSource& source, const WeightRequest& request) {
  const at::ScalarType dtype = config_dtype(source.config());
  const std::string module = request.name.substr(0, request.name.rfind('.'));
  const std::vector<WeightFormat>& announced = source.likely_quantisation().formats;
  const bool quantised = request.role == WeightRole::projection && !announced.empty() &&
                         std::ranges::none_of(source.spellings(module), [&](const std::string& name) {
                           return skips(source.likely_quantisation(), name);
                         });
  const WeightFormat format = quantised ? announced.front() : WeightFormat{.dtype = dtype};
  return format.codec().plan(request.name, shape_in(format, request), format, dtype);
}

StoredWeight find_stored(const BaseSource& source, const WeightRequest& request) {
  if (!source.contains(request.name)) {
    throw InputError(
        "{} has no tensor {}, which its config.json calls for. Check {}. If the config is right, the "
        "weights are incomplete, or belong to another model.",
        source.folder().string(), request.name, keys_deciding_presence(source.config(), request.name));
  }
  StoredWeight stored = source.describe(request.name);
  if (stored.shape != shape_in(stored.format, request)) {
    throw InputError("{}: tensor {} has shape {}, but config.json implies {}. Check {}.",
                     source.folder().string(), stored.data.name, stored.shape,
                     shape_in(stored.format, request), keys_deciding_shape(source.config(), request.name));
  }
  return stored;
}

}  // namespace

std::vector<int64_t> WeightRequest::part_shape() const {
  std::vector<int64_t> part = shape;
  if (expert >= 0) {
    part.erase(part.begin());
  } else if (!part.empty()) {
    part[0] = row_count >= 0 ? row_count : part[0] - first_row;
  }
  return part;
}

int64_t WeightRequest::first_value() const {
  if (shape.empty()) return 0;
  return (expert >= 0 ? expert : first_row) * c10::multiply_integers(shape.begin() + 1, shape.end());
}

BaseLayout::BaseLayout(BaseSource source, Storage storage) : source_(std::move(source)), storage_(storage) {}

int BaseLayout::add_unit(std::string name) {
  units_.push_back({std::move(name)});
  return units() - 1;
}

Weight BaseLayout::resolve(WeightRequest request) const {
  const bool sliced = request.first_row != 0 || request.row_count >= 0;
  TORCH_CHECK(
      request.expert < 0 || (request.shape.size() == 3 && request.expert < request.shape[0] && !sliced),
      request.name, " has no expert ", request.expert);
  const std::vector<int64_t> part = request.part_shape();
  TORCH_CHECK(request.role != WeightRole::projection || (part.size() == 2 && !sliced), request.name,
              ": a projection is one whole matrix");

  Weight weight;
  weight.stored = std::make_shared<StoredWeight>(source_.has_weights() ? find_stored(source_, request)
                                                                       : assume_stored(source_, request));
  if (weight.stored->format.has_scales() && part.size() != 2) {
    throw InputError("{}: tensor {} is quantised, which Upcast reads only for matrices.",
                     source_.folder().string(), request.name);
  }
  weight.format = choose_format(storage_, request.role, weight.stored->format);
  weight.request = std::move(request);
  weight.cols = part.empty() ? 1 : part.back();
  weight.rows = part.empty() ? 1 : c10::multiply_integers(part.begin(), part.end() - 1);
  if (weight.flipped()) std::swap(weight.rows, weight.cols);
  weight.bytes = PackedSizes(weight.format, weight.rows, weight.cols).total;
  return weight;
}

WeightId BaseLayout::add(int unit, WeightRequest request) {
  Unit& target = units_.at(unit);
  Weight& weight = weights_.emplace_back(resolve(std::move(request)));
  weight.offset = target.size;
  target.size += divide_up(weight.bytes, kAlignment) * kAlignment;
  target.weights.push_back(static_cast<int>(weights_.size()) - 1);
  return {unit, target.weights.back()};
}

WeightId BaseLayout::add_replaced(WeightRequest request) {
  weights_.emplace_back(resolve(std::move(request))).replaced = true;
  return {WeightId::kNoUnit, static_cast<int>(weights_.size()) - 1};
}

void BaseLayout::fuse(std::span<const WeightId> parts) {
  if (parts.empty() || std::ranges::any_of(parts, [&](WeightId id) { return weight(id).replaced; })) return;
  const int first = parts.front().index;
  const int count = static_cast<int>(parts.size());
  for (int part = 0; part < count; ++part) {
    const WeightRequest& request = weight(parts[part]).request;
    TORCH_CHECK(parts[part].unit == parts.front().unit && parts[part].index == first + part &&
                    request.role == WeightRole::projection,
                request.name, ": only consecutive projections of one unit can be fused");
  }
  const auto later = fused_.lower_bound(first + count);
  TORCH_CHECK(later == fused_.begin() || std::prev(later)->first + std::prev(later)->second <= first,
              weights_[first].request.name, ": a weight can be in only one fused group");
  fused_.emplace(first, count);
}

std::vector<int64_t> BaseLayout::unit_sizes() const {
  std::vector<int64_t> sizes;
  sizes.reserve(units_.size());
  for (const Unit& unit : units_) sizes.push_back(unit.size);
  return sizes;
}

std::map<std::string, int64_t> BaseLayout::bytes_by_format() const {
  std::map<std::string, int64_t> bytes;
  for (const Weight& weight : weights_) {
    if (!weight.replaced) bytes[std::string(weight.format.name())] += weight.bytes;
  }
  return bytes;
}

bool BaseLayout::changes_bits() const {
  return std::ranges::any_of(weights_, &Weight::changed_at_load);
}

at::Tensor BaseLayout::read(const WeightRequest& request) const {
  const Weight weight = resolve(request);
  const at::Tensor values = decode(WeightReader(source_).read_matrix(weight));
  return weight.flipped() ? values.t().contiguous() : values.view(request.part_shape());
}

BaseLayout BaseLayout::with_storage(Storage storage) const {
  BaseLayout other(source_.with_shifts(nullptr), storage);
  std::vector<int> unit_of(weights_.size());
  for (const Unit& unit : units_) {
    const int added = other.add_unit(unit.name);
    for (const int index : unit.weights) unit_of[index] = added;
  }
  for (size_t index = 0; index < weights_.size(); ++index) {
    const Weight& weight = weights_[index];
    weight.replaced ? other.add_replaced(weight.request) : other.add(unit_of[index], weight.request);
  }
  other.fused_ = fused_;
  return other;
}

// Rows of a multiple of 8 values start on the 16-byte boundaries that tensor cores need.
bool BaseLayout::forms_block(int first, int parts, at::ScalarType dtype) const {
  return std::ranges::all_of(std::span(weights_).subspan(first, parts), [&](const Weight& part) {
    return part.format == WeightFormat{.dtype = dtype} && part.cols == weights_[first].cols &&
           part.cols % 8 == 0 && (parts == 1 || !part.request.transposed);
  });
}

BaseLayout BaseLayout::with_spare(int64_t spare, at::ScalarType dtype) const {
  TORCH_CHECK(spare >= 0 && spare % 64 == 0, "spare room of ", spare, " is not a multiple of 64");
  BaseLayout other = *this;
  for (Unit& unit : other.units_) {
    unit.size = 0;
    for (size_t next = 0; next < unit.weights.size();) {
      const int first = unit.weights[next];
      const auto group = fused_.find(first);
      const bool block = spare > 0 && group != fused_.end() && forms_block(first, group->second, dtype);
      const int parts = block ? group->second : 1;
      for (Weight& part : std::span(other.weights_).subspan(first, parts)) {
        part.spare = block ? spare : 0;
        part.offset = unit.size;
        unit.size += part.extent();
      }
      if (block) unit.size += spare * (weights_[first].cols + spare) * at::elementSize(dtype);
      unit.size = divide_up(unit.size, kAlignment) * kAlignment;
      next += parts;
    }
  }
  return other;
}

BaseLayout BaseLayout::with_resident_experts(dist::Share share) const {
  BaseLayout other = *this;
  for (int unit = 0; share.size > 1 && unit < units(); ++unit) {
    other.units_[unit].weights.clear();
    for (const int index : units_[unit].weights) {
      Weight& weight = other.weights_[index];
      const std::optional<WeightRequest::Routed>& routed = weight.request.routed;
      if (!routed) {
        other.units_[unit].weights.push_back(index);
        continue;
      }
      if (!other.units_[unit].resident) {
        const int added = other.add_unit(units_[unit].name + " experts");
        other.units_[unit].resident = added;
      }
      const bool is_own = share.of(routed->count).contains(routed->index);
      weight.home = is_own ? Weight::Home::resident_unit : Weight::Home::other_rank;
      if (is_own) other.units_[*other.units_[unit].resident].weights.push_back(index);
    }
  }
  return other.with_spare(0, at::kFloat);
}

std::vector<dist::PlacedUnit> BaseLayout::placed_units(int shard_size) const {
  std::vector<dist::PlacedUnit> placed = dist::place_units(unit_sizes(), shard_size);
  for (const Unit& unit : units_) {
    if (unit.resident) placed[*unit.resident].placement = dist::UnitPlacement::resident;
  }
  return placed;
}

const Weight& UnitView::find(WeightId id) const {
  TORCH_CHECK(id && id.unit == unit_ && layout_ != nullptr, "weight ", id.index, " is not in unit ", unit_);
  const Weight& weight = layout_->weight(id);
  TORCH_CHECK(weight.home != Weight::Home::other_rank, weight.request.name, " is another rank's expert");
  return weight;
}

kernels::Matrix UnitView::matrix(WeightId id) const {
  const Weight& weight = find(id);
  const at::Tensor& bytes = weight.home == Weight::Home::resident_unit ? resident_ : bytes_;
  kernels::Matrix matrix = view_matrix(weight.format, weight.rows, weight.cols, bytes, weight.offset);
  matrix.transposed = weight.request.transposed && !weight.flipped();
  if (weight.spare > 0) {
    matrix.spare = weight.spare;
    matrix.data.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{weight.rows, weight.cols},
                                                             at::IntArrayRef{weight.cols + weight.spare, 1});
  }
  return matrix;
}

at::Tensor UnitView::tensor(WeightId id) const {
  const Weight& weight = find(id);
  TORCH_CHECK(!weight.format.has_scales(), weight.request.name, " is quantised");
  at::Tensor values = matrix(id).data;
  if (weight.spare == 0) values.unsafeGetTensorImpl()->set_sizes_contiguous(weight.request.part_shape());
  return values;
}

}  // namespace upcast
