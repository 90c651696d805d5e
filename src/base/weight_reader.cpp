#include "src/base/weight_reader.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/isfinite.h>

#include <algorithm>
#include <cstring>

#include "src/base/saved_base.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr int64_t kConvertValues = 1 << 20;

// Copies what `part`, which starts at `part_at`, has in common with `out`, which starts at `out_at`.
void copy_overlap(std::span<const std::byte> part, int64_t part_at, std::span<std::byte> out,
                  int64_t out_at) {
  const int64_t begin = std::max(part_at, out_at);
  const int64_t end = std::min(part_at + std::ssize(part), out_at + std::ssize(out));
  if (begin < end) std::copy_n(part.begin() + (begin - part_at), end - begin, out.begin() + (begin - out_at));
}

// The start of `out` that lies before `end`.
std::span<std::byte> before(int64_t end, std::span<std::byte> out, int64_t out_at) {
  return out.first(std::clamp<int64_t>(end - out_at, 0, std::ssize(out)));
}

at::Tensor narrow_checked(const Weight& weight, const at::Tensor& values) {
  at::Tensor narrowed = values.to(weight.format.dtype);
  if (!weight.changed_at_load() || at::isfinite(narrowed).all().item<bool>()) return narrowed;
  const at::Tensor wide = values.to(at::kFloat);
  const at::Tensor lost = wide.masked_select(at::isfinite(wide).logical_and(narrowed.isinf()));
  if (lost.numel() == 0) return narrowed;
  throw InputError("model.storage: {} cannot hold the value {:g} in {}. Use model.storage=auto.",
                   weight.format.name(), lost[0].item<float>(), weight.request.name);
}

}  // namespace

bool WeightReader::is_saved(const Weight& weight) const {
  const SavedBase* saved = source_->saved();
  return saved != nullptr && weight.changed_at_load() && !source_->shift_of(weight.request.name) &&
         saved->loaded_format(weight.stored->data.name) == weight.format.name();
}

bool WeightReader::converts(const Weight& weight) const {
  if (source_->shift_of(weight.request.name)) return true;
  const WeightFormat& stored = weight.stored->format;
  const bool plain = !weight.format.has_scales() && !stored.has_scales();
  return !plain && weight.format != stored && !is_saved(weight);
}

void WeightReader::read(const Weight& weight, int64_t offset, std::span<std::byte> out) {
  const std::string& name = weight.stored->data.name;
  std::fill(out.begin(), out.end(), std::byte{0});  // unlike ranges::fill, a memset
  if (is_saved(weight)) {
    const SavedBase* saved = source_->saved();
    const int64_t start = weight.format.has_scales()
                              ? std::max<int64_t>(weight.request.expert, 0) * weight.bytes
                              : weight.request.first_value() * (weight.bytes / (weight.rows * weight.cols));
    saved->read_loaded(name, start + offset, before(saved->saved_bytes(name), out, start + offset));
  } else if (!converts(weight)) {
    weight.format.has_scales() ? read_as_stored(weight, offset, out) : read_plain(weight, offset, out);
  } else {
    const std::string key =
        fmt::format("{} {} {} {}", name, weight.request.first_value(), weight.rows, weight.bytes);
    if (key != converted_key_) {
      converted_key_.clear();
      converted_ = {};
      converted_ = convert(weight);
      converted_key_ = key;
    }
    copy_overlap(packed_bytes(converted_), 0, out, offset);
  }
}

void WeightReader::read_plain(const Weight& weight, int64_t offset, std::span<std::byte> out) const {
  const TensorInfo& stored = weight.stored->data;
  const auto size = static_cast<int64_t>(at::elementSize(weight.format.dtype));
  const int64_t out_at = weight.request.first_value() * size + offset;
  out = before(stored.elements() * size, out, out_at);
  if (out.empty()) return;
  if (stored.dtype == weight.format.dtype) {
    source_->tensors().read(stored.name, out_at, out);
    return;
  }
  const int64_t end = divide_up(out_at + std::ssize(out), size);
  for (int64_t first = out_at / size; first < end; first += kConvertValues) {
    const at::Tensor values = at::empty({std::min(kConvertValues, end - first)}, stored.dtype);
    source_->tensors().read(stored.name, first * values.element_size(), tensor_bytes(values));
    copy_overlap(tensor_bytes(narrow_checked(weight, values)), first * size, out, out_at);
  }
}

void WeightReader::read_as_stored(const Weight& weight, int64_t offset, std::span<std::byte> out) const {
  const PackedSizes sizes(weight.format, weight.rows, weight.cols);
  const int64_t index = std::max<int64_t>(weight.request.expert, 0);
  const std::span<std::byte> codes = before(sizes.data, out, offset);
  if (!codes.empty()) source_->tensors().read(weight.stored->data.name, index * sizes.data + offset, codes);
  if (codes.size() == out.size()) return;
  const kernels::Matrix matrix = read_scales(source_->tensors(), *weight.stored, index);
  copy_overlap(tensor_bytes(matrix.scales), sizes.scales_at, out, offset);
  if (matrix.nested.defined()) copy_overlap(tensor_bytes(matrix.nested), sizes.nested_at, out, offset);
}

kernels::Matrix WeightReader::convert(const Weight& weight) const {
  if (quantiser_ && quantises(weight)) {
    return view_matrix(weight.format, weight.rows, weight.cols, quantiser_(weight), 0);
  }
  const StoredWeight& stored = *weight.stored;
  const TensorSource& tensors = source_->tensors();
  const int64_t index = std::max<int64_t>(weight.request.expert, 0);
  const WeightShift* shift = source_->shift_of(weight.request.name);
  if (!stored.format.has_scales() && !weight.flipped() && !shift) {
    return quantise(weight.format, weight.rows, weight.cols, [&](int64_t first, int64_t count) {
      const at::Tensor rows = at::empty({count, weight.cols}, stored.data.dtype);
      tensors.read(stored.data.name,
                   (weight.request.first_value() + first * weight.cols) * rows.element_size(),
                   tensor_bytes(rows));
      return rows.to(at::kFloat);
    });
  }

  at::Tensor values = decode(upcast::read_matrix(tensors, stored, index));
  if (shift) values = shift->subtracted_from(values);
  if (stored.format.flips(weight.request.transposed) != weight.flipped()) values = values.t().contiguous();
  if (weight.format.has_scales()) {
    return quantise(weight.format, weight.rows, weight.cols,
                    [&](int64_t first, int64_t count) { return values.narrow(0, first, count); });
  }
  const int64_t first_row = weight.request.first_row;
  const at::Tensor rows = values.slice(0, first_row, first_row + weight.rows);
  kernels::Matrix matrix = new_matrix(weight.format, weight.rows, weight.cols);
  matrix.data.narrow(0, 0, rows.size(0)).copy_(narrow_checked(weight, rows));
  return matrix;
}

// The values are read in one piece into the start of `out`, and then moved apart, the last row first.
void WeightReader::read_with_spare(const Weight& weight, int64_t offset, std::span<std::byte> out) {
  const int64_t width = weight.bytes / weight.rows;
  const int64_t pitch = weight.extent() / weight.rows;
  const auto packed = [&](int64_t at) { return at / pitch * width + std::min(at % pitch, width); };
  int64_t end = offset + std::ssize(out);
  if (packed(end) > packed(offset)) read(weight, packed(offset), out.first(packed(end) - packed(offset)));
  while (end > offset) {
    const int64_t begin = std::max(offset, (end - 1) / pitch * pitch);
    const int64_t count = packed(end) - packed(begin);
    const std::span<std::byte> row = out.subspan(begin - offset, end - begin);
    std::memmove(row.data(), out.data() + (packed(begin) - packed(offset)), count);
    std::ranges::fill(row.subspan(count), std::byte{0});
    end = begin;
  }
}

void WeightReader::read_unit(const BaseLayout& layout, int unit, int64_t offset, std::span<std::byte> out) {
  int64_t filled = 0;
  for (const int index : layout.unit_weights(unit)) {
    const Weight& weight = layout.weights()[index];
    const int64_t begin = std::max<int64_t>(weight.offset - offset, 0);
    const int64_t end = std::min(weight.offset + weight.extent() - offset, std::ssize(out));
    if (begin >= end) continue;
    std::fill(out.begin() + filled, out.begin() + begin, std::byte{0});
    const int64_t within = offset + begin - weight.offset;
    const std::span<std::byte> piece = out.subspan(begin, end - begin);
    weight.spare > 0 ? read_with_spare(weight, within, piece) : read(weight, within, piece);
    filled = end;
  }
  std::fill(out.begin() + filled, out.end(), std::byte{0});
}

kernels::Matrix WeightReader::read_matrix(const Weight& weight) {
  const at::Tensor bytes = at::empty({weight.bytes}, at::kByte);
  read(weight, 0, tensor_bytes(bytes));
  return view_matrix(weight.format, weight.rows, weight.cols, bytes, 0);
}

}  // namespace upcast
