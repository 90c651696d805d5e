// What the codecs' own files share.
#pragma once

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include "src/base/codecs/codec.h"
#include "src/base/codecs/config_section.h"
#include "src/formats/safetensors.h"
#include "src/support/error.h"

namespace upcast {

// A codec's file ends with `template const ScaledCodec& codec_instance<ItsClass>();`, so that the registry
// needs only the name of the class.
template <class Class>
const ScaledCodec& codec_instance() {
  static const Class codec;
  return codec;
}

constexpr bool is_wide_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

template <class... Args>
[[noreturn]] void refuse_tensor(const TensorSource& tensors, const std::string& name,
                                fmt::format_string<Args...> format, Args&&... args) {
  throw InputError("{}: tensor {} {}", tensors.location(), name,
                   fmt::format(format, std::forward<Args>(args)...));
}

// The scales of matrix `index`, flat and in the file's dtype.
inline at::Tensor read_stored_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index) {
  at::Tensor scales =
      at::empty({Blocks(weight.format, weight.rows(), weight.cols()).count()}, weight.scales.dtype);
  tensors.read(weight.scales.name, index * static_cast<int64_t>(scales.nbytes()), tensor_bytes(scales));
  return scales;
}

// The inverse, for the matrix that starts at value `first` of the flattened weight.
inline void write_stored_scales(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
                                const at::Tensor& scales) {
  const int64_t index = first / (weight.rows() * weight.cols());
  writer.write(weight.scales.name, index * static_cast<int64_t>(scales.nbytes()), tensor_bytes(scales));
}

}  // namespace upcast
