// NVFP4: E2M1 codes, an e4m3 scale for each 16 in X_scale, and one fp32 scale for the matrix. ModelOpt has
// the codes in X, and multiplies by X_scale_2. compressed-tensors has them in X_packed, and divides by
// X_global_scale.
#include <ATen/TensorOperators.h>

#include <cmath>

#include "src/base/codecs/grouped.h"

namespace upcast {
namespace {

constexpr std::string_view kModelOpt = "modelopt";
constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr int64_t kGroup = 16;
constexpr WeightFormat kNvfp4{kernels::Encoding::nvfp4, at::kByte, 1, kGroup, true};

constexpr const char* kDecode =
    R"(for name in [name.removesuffix("{0}") for name in weights if name.endswith(".weight{0}")]:
    scales = weights.pop(name + "_scale").float() {1} weights.pop(name + "{0}")
    codes = nibbles(weights.pop(name{2})).view(*scales.shape, -1)
    weights[name] = (e2m1[codes] * scales[..., None]).flatten(1).to(dtype)
)";

bool from_modelopt(const StoredWeight& weight) {
  return weight.data.name == weight.name;
}

}  // namespace

class Nvfp4Codec final : public GroupedCodec {
 public:
  Nvfp4Codec()
      : GroupedCodec({.encoding = kNvfp4.encoding,
                      .formats = {{"nvfp4", kNvfp4}},
                      .in_files = "NVFP4 with {0}_scale_2 or {0}_global_scale",
                      .configs = {{kModelOpt}, {kCompressedTensors, "nvfp4-pack-quantized"}},
                      .calibration = {".input_global_scale"},
                      .data_suffix = "_packed"}) {}

  bool holds(const TensorSource& tensors, const std::string& name) const override {
    const TensorInfo* packed = tensors.find(name + "_packed");
    return packed != nullptr ? packed->dtype == at::kByte
                             : tensors.find(name) != nullptr && tensors.find(name + "_scale_2") != nullptr;
  }

  StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& /*config*/,
                        const std::string& name) const override {
    refuse_extras(tensors, name);
    const bool divides = tensors.find(name + "_packed") != nullptr;
    const TensorInfo& data = require(tensors, divides ? name + "_packed" : name, name, {at::kByte});
    const TensorInfo& whole =
        require(tensors, name + (divides ? "_global_scale" : "_scale_2"), data.name, {at::kFloat});
    const TensorInfo& scales = require(tensors, name + "_scale", data.name, {at::kFloat8_e4m3fn});
    if (data.shape.size() != 2 || data.elements() == 0 || data.shape[1] % (kGroup / 2) != 0 ||
        scales.shape != std::vector{data.shape[0], data.shape[1] / (kGroup / 2)} || whole.elements() != 1) {
      refuse_tensor(
          tensors, data.name,
          "has shape {}, and scales of shapes {} and {}. NVFP4 needs [out, in / 2], a scale for each "
          "8 bytes, and one for the matrix.",
          data.shape, scales.shape, whole.shape);
    }
    const at::Tensor stored = tensors.read(whole.name);
    StoredWeight weight{.name = name,
                        .shape = {data.shape[0], 2 * data.shape[1]},
                        .format = kNvfp4,
                        .data = data,
                        .scales = scales,
                        .others = {whole},
                        .state = {static_cast<const char*>(stored.const_data_ptr()), stored.nbytes()}};
    const float scale = weight.scale_rule.of_matrix.at(divides ? 1 : 0) = stored.item<float>();
    if (!std::isfinite(scale) || scale <= 0)
      refuse_tensor(tensors, whole.name, "is {}, and must be positive.", scale);
    return weight;
  }

  // ModelOpt's other algorithms smooth the inputs, or use integers. Its fp8 is the fp8 codec's.
  QuantisationConfig read_config(const ConfigSection& config) const override {
    if (config.get("quant_method") == Json(kModelOpt)) {
      const Json algorithm =
          config.one_of("quant_algo", nullptr, {"NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "FP8"});
      return {.formats = {algorithm == "FP8" ? WeightFormat{kernels::Encoding::scaled, at::kFloat8_e4m3fn}
                                             : kNvfp4}};
    }
    for (const ConfigSection& weights : config.compressed_weights()) {
      weights.one_of("type", "int", {"float"});
      weights.one_of("num_bits", 8, {4});
      weights.one_of("symmetric", true, {true});
      weights.one_of("group_size", kGroup, {kGroup});
    }
    return {.formats = {kNvfp4}};
  }
  ConfigScheme scheme(const StoredWeight& weight) const override {
    return {from_modelopt(weight) ? kModelOpt : kCompressedTensors};
  }
  std::vector<std::string> skip_keys(const Json& /*config*/) const override { return {"ignore"}; }

  PythonDecoder python_decoder(std::span<const StoredWeight* const> stored,
                               const QuantisationConfig& /*config*/, bool /*transposed*/) const override {
    return {kPythonCodes + (from_modelopt(*stored.front())
                                ? fmt::format(kDecode, "_scale_2", "*", "")
                                : fmt::format(kDecode, "_global_scale", "/", " + \"_packed\""))};
  }

 private:
  at::ScalarType scale_dtype(const WeightFormat& /*format*/) const override { return at::kFloat8_e4m3fn; }
  float reach() const override { return 7; }
  // The matrix's own scale never changes, because vLLM needs Q, K and V to share theirs.
  at::Tensor scales_for(const at::Tensor& maxima, const ScaleRule& rule) const override {
    return (maxima / 6 * rule.of_matrix[1] / rule.of_matrix[0])
        .clamp_max(kernels::float_format(at::kFloat8_e4m3fn).largest);
  }
};

template const ScaledCodec& codec_instance<Nvfp4Codec>();

}  // namespace upcast
