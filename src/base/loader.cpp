#include "src/base/loader.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

namespace upcast {
namespace {

// One thread gets a fraction of what an NVMe array, or even the page cache, can deliver.
constexpr int64_t kLeastBytesPerThread = int64_t{2} << 20;

// `read` is called with a reader of each thread's own.
template <class Read>
void read_on_all_threads(const BaseSource& source, int64_t offset, std::span<std::byte> out,
                         const Read& read) {
  at::parallel_for(0, std::ssize(out), kLeastBytesPerThread, [&](int64_t begin, int64_t end) {
    WeightReader reader(source);
    read(reader, offset + begin, out.subspan(begin, end - begin));
  });
}

// The same matrix in the format, and so the orientation, that it has on disk.
Weight as_stored(Weight weight) {
  const bool was_flipped = weight.flipped();
  weight.format = weight.stored->format;
  if (weight.flipped() != was_flipped) std::swap(weight.rows, weight.cols);
  weight.bytes = PackedSizes(weight.format, weight.rows, weight.cols).total;
  return weight;
}

}  // namespace

Loader::Loader(const BaseLayout& layout, at::Device device, const kernels::Kernels& kernels,
               int64_t buffer_bytes)
    : layout_(layout), kernels_(kernels), reader_(layout.source()) {
  if (!device.is_cpu()) uploader_.emplace(device, buffer_bytes);
}

void Loader::load(int unit, int64_t offset, const at::Tensor& out) {
  if (!uploader_) return reader_.read_unit(layout_, unit, offset, tensor_bytes(out));
  const c10::Event allocated = uploader_->stream().mark();
  int64_t filled = 0;
  for (const int index : layout_.unit_weights(unit)) {
    const Weight& weight = layout_.weights()[index];
    const int64_t begin = std::max<int64_t>(weight.offset - offset, 0);
    const int64_t end = std::min(weight.offset + weight.bytes - offset, out.numel());
    if (begin >= end || !reader_.quantises(weight)) continue;
    copy_range(unit, offset + filled, out.slice(0, filled, begin), allocated);
    out.slice(0, begin, end).copy_(quantised(weight).narrow(0, offset + begin - weight.offset, end - begin));
    filled = end;
  }
  copy_range(unit, offset + filled, out.slice(0, filled), allocated);
}

WeightReader Loader::host_reader() {
  if (!uploader_) return WeightReader(layout_.source());
  return WeightReader(layout_.source(), [this](const Weight& weight) { return quantised(weight).cpu(); });
}

void Loader::copy_range(int unit, int64_t offset, const at::Tensor& out, const c10::Event& ready) {
  // A weight that is decoded whole needs the one reader that keeps it between pieces.
  const bool decodes = std::ranges::any_of(layout_.unit_weights(unit), [&](int index) {
    const Weight& weight = layout_.weights()[index];
    return reader_.converts(weight) && !reader_.quantises(weight);
  });
  const auto read = [&](WeightReader& reader, int64_t at, std::span<std::byte> piece) {
    reader.read_unit(layout_, unit, offset + at, piece);
  };
  uploader_->fill(out, ready, [&](int64_t at, std::span<std::byte> piece) {
    decodes ? read(reader_, at, piece) : read_on_all_threads(layout_.source(), at, piece, read);
  });
}

kernels::Matrix Loader::upload_stored(const Weight& weight, Landing& landing) {
  const dist::CopyStream& stream = uploader_->stream();
  const Weight stored = as_stored(weight);
  if (!landing.free || landing.bytes.numel() < stored.bytes) {
    landing.bytes.reset();
    landing.bytes = at::empty({stored.bytes}, at::TensorOptions(stream.device()).dtype(at::kByte));
    landing.free = stream.mark();
  }
  const auto read = [&](WeightReader& reader, int64_t at, std::span<std::byte> piece) {
    reader.read(stored, at, piece);
  };
  const BaseSource on_disk = layout_.source().with_shifts(nullptr);
  uploader_->fill(
      landing.bytes.narrow(0, 0, stored.bytes), *landing.free,
      [&](int64_t at, std::span<std::byte> piece) { read_on_all_threads(on_disk, at, piece, read); });
  return view_matrix(stored.format, stored.rows, stored.cols, landing.bytes, 0);
}

at::Tensor Loader::quantised(const Weight& weight) {
  Landing& landing = landings_[turn_++ % landings_.size()];
  const kernels::Matrix stored = upload_stored(weight, landing);
  at::Tensor values = stored.data;
  if (weight.stored->format.quantised()) {
    values = at::empty({stored.rows, stored.cols}, values.options().dtype(at::kFloat));
    kernels_.widen(stored, values);
  }
  if (const WeightShift* shift = layout_.source().shift_of(weight.request.name))
    values = shift->subtracted_from(values);
  if (as_stored(weight).flipped() != weight.flipped()) values = values.t().contiguous();

  // Zeros, for the gaps between codes and scales.
  at::Tensor bytes = at::zeros({weight.bytes}, landing.bytes.options());
  kernels_.quantise(view_matrix(weight.format, weight.rows, weight.cols, bytes, 0), values);
  landing.free = uploader_->stream().mark();
  return bytes;
}

}  // namespace upcast
