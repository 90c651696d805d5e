#include "src/base/codecs/format.h"

#include <fmt/format.h>

#include <stdexcept>

#include "src/base/codecs/codec.h"

namespace upcast {

std::string_view precision_name(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return "fp32";
    case at::kBFloat16:
      return "bf16";
    case at::kHalf:
      return "fp16";
    case at::kFloat8_e4m3fn:
      return "fp8_e4m3";
    case at::kFloat8_e5m2:
      return "fp8_e5m2";
    default:
      return c10::toString(dtype);
  }
}

std::string_view torch_dtype_name(at::ScalarType dtype) {
  return dtype == at::kHalf ? "float16" : dtype == at::kBFloat16 ? "bfloat16" : "float32";
}

WeightFormat WeightFormat::named(std::string_view name) {
  for (const Codec* codec : all_codecs()) {
    for (const NamedFormat& entry : codec->traits.formats) {
      if (entry.name == name) return entry.format;
    }
  }
  throw std::logic_error(fmt::format("no codec has a format named {}", name));
}

WeightFormat WeightFormat::of(const kernels::Matrix& matrix) {
  return {matrix.encoding,
          matrix.data.scalar_type(),
          matrix.block_rows,
          matrix.block_cols,
          matrix.nested.defined(),
          matrix.encoding == kernels::Encoding::int4 ? matrix.scales.scalar_type() : at::kFloat};
}

const Codec& WeightFormat::codec() const {
  return has_scales() ? scaled_codec() : plain_codec();
}

const ScaledCodec& WeightFormat::scaled_codec() const {
  for (const ScaledCodec* codec : scaled_codecs()) {
    if (codec->traits.encoding == encoding) return *codec;
  }
  throw std::logic_error(fmt::format("no codec with scales has encoding {}", static_cast<int>(encoding)));
}

bool WeightFormat::flips(bool transposed) const {
  return transposed && codec().traits.always_out_by_in;
}

std::vector<int64_t> WeightFormat::stored_shape(std::vector<int64_t> shape, bool transposed) const {
  if (flips(transposed) && shape.size() >= 2) std::swap(shape[shape.size() - 2], shape.back());
  return shape;
}

std::string_view WeightFormat::name() const {
  for (const NamedFormat& entry : codec().traits.formats) {
    if (entry.format.dtype == dtype) return entry.name;
  }
  return precision_name(dtype);  // fp8 without scales
}

WeightFormat choose_format(Storage storage, WeightRole role, const WeightFormat& on_disk) {
  if (storage != Storage::automatic) {
    const WeightFormat asked = WeightFormat::of(storage);
    if (!asked.quantised()) return asked;
    // Quantising twice would only add error, so codes of the right type keep the scales they came with.
    if (role == WeightRole::projection) return asked.name() == on_disk.name() ? on_disk : asked;
  }
  if (role == WeightRole::projection || !on_disk.quantised()) return on_disk;
  return {.dtype = on_disk.has_scales() ? at::kFloat : at::kBFloat16};
}

bool is_lossless(const WeightFormat& from, const WeightFormat& to) {
  if (from == to) return true;
  if (to.quantised()) return false;
  return to.dtype == at::kFloat || (!from.has_scales() && is_fp8(from.dtype));
}

}  // namespace upcast
