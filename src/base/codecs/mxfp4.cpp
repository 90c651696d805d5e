// MXFP4, as gpt-oss has its experts: X_blocks holds E2M1 codes, and X_scales a power of two for each 32.
#include <ATen/TensorOperators.h>

#include "src/base/codecs/grouped.h"

namespace upcast {
namespace {

constexpr std::string_view kMethod = "mxfp4";
constexpr int64_t kGroup = 32;
constexpr WeightFormat kMxfp4{kernels::Encoding::mxfp4, at::kByte, 1, kGroup};

constexpr const char* kDecode =
    R"(for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
    scales = weights.pop(name + "_scales").view(torch.uint8).float().sub(127).exp2()
    weights[name] = (e2m1[nibbles(weights.pop(name + "_blocks"))] * scales[..., None]).flatten(-2){}.to(dtype)
)";

}  // namespace

class Mxfp4Codec final : public GroupedCodec {
 public:
  Mxfp4Codec()
      : GroupedCodec({.encoding = kMxfp4.encoding,
                      .formats = {{"mxfp4", kMxfp4}},
                      .in_files = "MXFP4 in {}_blocks",
                      .always_out_by_in = true,
                      .configs = {{kMethod}},
                      .data_suffix = "_blocks"}) {}

  bool holds(const TensorSource& tensors, const std::string& name) const override {
    return tensors.find(name + "_blocks") != nullptr;
  }

  StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& /*config*/,
                        const std::string& name) const override {
    const TensorInfo& data = require(tensors, name + "_blocks", name, {at::kByte});
    const TensorInfo& scales =
        require(tensors, name + "_scales", data.name, {at::kByte, at::kFloat8_e8m0fnu});
    if (data.shape.size() != 4 || data.shape[3] != kGroup / 2 || data.elements() == 0 ||
        scales.shape != std::vector(data.shape.begin(), data.shape.end() - 1)) {
      refuse_tensor(
          tensors, data.name,
          "has shape {} and scales of shape {}. MXFP4 needs [experts, out, in / 32, 16], and a scale "
          "for each 16 bytes.",
          data.shape, scales.shape);
    }
    return {.name = name,
            .shape = {data.shape[0], data.shape[1], data.shape[2] * kGroup},
            .format = kMxfp4,
            .data = data,
            .scales = scales};
  }

  QuantisationConfig read_config(const ConfigSection& /*config*/) const override {
    // Only experts are ever held so, whatever the config lists.
    return {.formats = {kMxfp4}, .skipped = {"self_attn"}};
  }
  ConfigScheme scheme(const StoredWeight& /*weight*/) const override { return {kMethod}; }
  std::vector<std::string> skip_keys(const Json& /*config*/) const override {
    return {"modules_to_not_convert"};
  }

  PythonDecoder python_decoder(std::span<const StoredWeight* const> /*stored*/,
                               const QuantisationConfig& /*config*/, bool transposed) const override {
    return {kPythonCodes + fmt::format(kDecode, transposed ? ".mT" : "")};
  }

 private:
  at::ScalarType scale_dtype(const WeightFormat& /*format*/) const override { return at::kFloat8_e8m0fnu; }
  float reach() const override { return 7; }
  at::Tensor scales_for(const at::Tensor& maxima, const ScaleRule& /*rule*/) const override {
    return (maxima / reach()).log2().ceil().clamp(-126, 127).exp2();
  }
};

template const ScaledCodec& codec_instance<Mxfp4Codec>();

}  // namespace upcast
