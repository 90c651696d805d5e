// Values without scales: fp32, bf16, fp16, or fp8 in files that have no scales for it.
#include "src/base/codecs/implementation.h"

namespace upcast {
namespace {

class PlainCodec final : public Codec {
 public:
  PlainCodec()
      : Codec({.encoding = kernels::Encoding::plain,
               .formats = {{"fp32", {.dtype = at::kFloat}},
                           {"bf16", {.dtype = at::kBFloat16}},
                           {"fp16", {.dtype = at::kHalf}}},
               .in_files = "F32, BF16, F16"}) {}

  MatrixTensors in_memory(const WeightFormat& format, int64_t rows, int64_t cols) const override {
    return {.data = {format.dtype, {rows, cols}}};
  }

  bool holds(const TensorSource& tensors, const std::string& name) const override {
    const TensorInfo* data = tensors.find(name);
    return data != nullptr && is_wide_float(data->dtype);
  }

  StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& /*config*/,
                        const std::string& name) const override {
    const TensorInfo& data = tensors.info(name);
    return {.name = name, .shape = data.shape, .format = {.dtype = data.dtype}, .data = data};
  }

  StoredWeight plan(const std::string& name, const std::vector<int64_t>& shape, const WeightFormat& format,
                    at::ScalarType /*model_dtype*/) const override {
    return {.name = name, .shape = shape, .format = format, .data = {name, format.dtype, shape}};
  }

  // The matrix may be any run of values.
  void write(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
             const kernels::Matrix& matrix) const override {
    writer.write(weight.data.name, first * matrix.data.element_size(), tensor_bytes(matrix.data));
  }

  std::string python_rounding(const WeightFormat& format) const override {
    return fmt::format("    weight.copy_(weight.to(torch.{}))\n", torch_dtype_name(format.dtype));
  }
};

}  // namespace

const Codec& plain_codec() {
  static const PlainCodec codec;
  return codec;
}

}  // namespace upcast
