// compressed-tensors' pack-quantized int4, as Kimi K2 Thinking has its experts. X_packed holds eight codes in
// each int32, the first in the lowest bits, and each is its value plus 8.
#include <ATen/TensorOperators.h>

#include "src/base/codecs/grouped.h"

namespace upcast {
namespace {

constexpr std::string_view kMethod = "compressed-tensors";
constexpr int64_t kPerWord = 8;
constexpr WeightFormat kInt4{kernels::Encoding::int4, at::kByte, 1, 32, false, at::kBFloat16};

constexpr const char* kDecode =
    R"(for name in [name.removesuffix("_shape") for name in weights if name.endswith(".weight_shape")]:
    scales, rows = weights.pop(name + "_scale").float(), weights.pop(name + "_shape")[0]
    codes = nibbles(weights.pop(name + "_packed").view(torch.uint8)).view(rows, scales.shape[1], -1) - 8
    weights[name] = (codes * scales[..., None]).flatten(1).to(dtype)
)";

}  // namespace

class Int4Codec final : public GroupedCodec {
 public:
  Int4Codec()
      : GroupedCodec({.encoding = kInt4.encoding,
                      .formats = {{"int4", kInt4}},
                      .in_files = "int4 in {}_packed",
                      .configs = {{kMethod, "pack-quantized"}},
                      .data_suffix = "_packed"}) {}

  bool holds(const TensorSource& tensors, const std::string& name) const override {
    return tensors.find(name + "_packed") != nullptr;
  }

  StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& /*config*/,
                        const std::string& name) const override {
    refuse_extras(tensors, name);
    const TensorInfo& data = require(tensors, name + "_packed", name, {at::kInt});
    const TensorInfo& scales =
        require(tensors, name + "_scale", data.name, {at::kBFloat16, at::kHalf, at::kFloat});
    const TensorInfo& sizes = require(tensors, name + "_shape", data.name, {at::kLong, at::kInt});
    if (sizes.elements() != 2) refuse_tensor(tensors, sizes.name, "must hold two numbers.");
    const at::Tensor stored = tensors.read(sizes.name).flatten();
    const std::vector shape{stored[0].item<int64_t>(), stored[1].item<int64_t>()};

    const bool fits = data.shape.size() == 2 && scales.shape.size() == 2 && scales.elements() > 0 &&
                      data.elements() > 0 && shape == std::vector{data.shape[0], data.shape[1] * kPerWord} &&
                      scales.shape[0] == shape[0] && data.shape[1] % scales.shape[1] == 0;
    if (!fits) {
      refuse_tensor(
          tensors, data.name,
          "has shape {} and scales of shape {}, for a weight of shape {}. int4 needs 8 codes in each "
          "number, and rows of equal groups whose size is a multiple of 8.",
          data.shape, scales.shape, shape);
    }
    WeightFormat format = kInt4;
    format.block_cols = shape[1] / scales.shape[1];
    format.scale_dtype = scales.dtype;
    return {.name = name,
            .shape = shape,
            .format = format,
            .data = data,
            .scales = scales,
            .others = {sizes},
            .state = {static_cast<const char*>(stored.const_data_ptr()), stored.nbytes()}};
  }

  QuantisationConfig read_config(const ConfigSection& config) const override {
    QuantisationConfig result;
    for (const ConfigSection& weights : config.compressed_weights()) {
      weights.one_of("type", "int", {"int"});
      weights.one_of("num_bits", 8, {4});
      weights.one_of("symmetric", true, {true});
      // Only "group" reorders the columns.
      weights.one_of("actorder", false, {false, "weight", "static"});
      WeightFormat& format = result.formats.emplace_back(kInt4);
      format.block_cols = 0;
      if (weights.one_of("strategy", "group", {"group", "channel"}) == "channel") continue;
      const Json& size = weights.get("group_size");
      if (!size.is_number_integer() || size < 1 || size > 1 << 30 || size.get<int64_t>() % kPerWord != 0)
        weights.refuse("group_size", size, "multiples of 8");
      format.block_cols = size.get<int64_t>();
    }
    return result;
  }
  ConfigScheme scheme(const StoredWeight& /*weight*/) const override { return {kMethod}; }
  std::vector<std::string> skip_keys(const Json& /*config*/) const override { return {"ignore"}; }

  PythonDecoder python_decoder(std::span<const StoredWeight* const> /*stored*/,
                               const QuantisationConfig& /*config*/, bool /*transposed*/) const override {
    return {std::string(kPythonCodes) + kDecode};
  }

 private:
  at::ScalarType scale_dtype(const WeightFormat& format) const override { return format.scale_dtype; }
  float reach() const override { return 8.5F; }  // the codes go down to -8
  at::Tensor scales_for(const at::Tensor& maxima, const ScaleRule& /*rule*/) const override {
    return maxima / 7;
  }
};

template const ScaledCodec& codec_instance<Int4Codec>();

}  // namespace upcast
