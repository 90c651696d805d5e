// fp8 codes with a scale for each block, each row or the whole matrix. transformers' own method names the
// scales X_scale_inv; compressed-tensors and ModelOpt name them X_scale. Both multiply the codes.
#include <algorithm>
#include <set>

#include "src/base/codecs/implementation.h"

namespace upcast {
namespace {

using kernels::Encoding;

constexpr std::string_view kOwnMethod = "fp8";
constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr WeightFormat kE4m3{Encoding::scaled, at::kFloat8_e4m3fn, 128, 128};
constexpr WeightFormat kE5m2{Encoding::scaled, at::kFloat8_e5m2, 128, 128};

constexpr const char* kDecodeFp8 = R"(for name in [name for name in weights if name + "{0}" in weights]:
    codes, scales = weights[name].float(), weights.pop(name + "{0}").float(){1}
{2}    weights[name] = (codes * scales).to(dtype)
)";

constexpr const char* kSpreadBlocks = R"(    rows, columns = codes.shape[-2:]
    scales = scales.view(*codes.shape[:-2], -(-rows // {0}), -1)
    scales = scales.repeat_interleave({0}, -2).repeat_interleave({1}, -1)[..., :rows, :columns]
)";

constexpr const char* kRoundToFp8 =
    R"(            for block in [block for rows in matrix.split({1}) for block in rows.split({2}, 1)]:
                scale = block.abs().max().clamp(min=1e-30) / torch.finfo(torch.{0}).max
                block.copy_((block / scale).to(torch.{0}).float() * scale)
)";

// Scales may be stored as one-byte exponents.
bool is_exponent(at::ScalarType dtype) {
  return dtype == at::kByte || dtype == at::kFloat8_e8m0fnu;
}

// The scales' shape says which of the announced block sizes this tensor has, or that it has one scale per
// matrix or per row. Edge blocks may be short, so a block size cannot be inferred from the shape.
WeightFormat match_scales(const TensorSource& tensors, const QuantisationConfig& config,
                          const StoredWeight& weight) {
  std::vector<WeightFormat> candidates = config.formats;
  if (candidates.empty()) candidates.push_back(kE4m3);
  candidates.push_back({.block_rows = 0});
  candidates.push_back({.block_rows = 1});
  std::vector<int64_t> grid = weight.scales.shape;
  if (weight.shape.size() == 3 && !grid.empty() && grid[0] == weight.matrices()) grid.erase(grid.begin());
  if (grid.size() < 2) grid.resize(2, 1);
  for (const WeightFormat& candidate : candidates) {
    const WeightFormat format{Encoding::scaled, weight.data.dtype,
                              candidate.block_rows > 0 ? candidate.block_rows : weight.rows(),
                              candidate.block_cols > 0 ? candidate.block_cols : weight.cols()};
    const Blocks blocks(format, weight.rows(), weight.cols());
    if (grid == std::vector{blocks.down(), blocks.across()} &&
        weight.scales.elements() == blocks.count() * weight.matrices()) {
      return format;
    }
  }
  refuse_tensor(
      tensors, weight.scales.name,
      "has shape {}, which for a weight of shape {} is neither one scale per matrix, one per row, nor the "
      "blocks of config.json's quantization_config.",
      weight.scales.shape, weight.shape);
}

// transformers on a GPU, and vLLM, cast all scaled fp8 to e4m3, which ends at 448. That is e5m2's largest
// value over 128, so moving this power of two into the scales makes every code fit.
kernels::Matrix within_e4m3(kernels::Matrix matrix) {
  constexpr float kLargest = 448;
  constexpr float kShift = 128;
  if (matrix.data.scalar_type() != at::kFloat8_e5m2) return matrix;
  const at::Tensor codes = matrix.data.to(at::kFloat);
  if (codes.max().item<float>() <= kLargest && codes.min().item<float>() >= -kLargest) return matrix;
  matrix.data = codes.div_(kShift).to(at::kFloat8_e5m2);
  matrix.scales = matrix.scales.mul(kShift);
  return matrix;
}

WeightFormat read_blocks(const ConfigSection& config, const std::string& key, at::ScalarType dtype) {
  const Json& sides = config.get(key);
  const auto is_side = [](const Json& side) {
    return side.is_number_integer() && side > 0 && side < 1 << 30;
  };
  if (!sides.is_array() || sides.size() != 2 || !std::all_of(sides.begin(), sides.end(), is_side))
    config.refuse(key, sides, "two positive integers");
  return {Encoding::scaled, dtype, sides[0].get<int64_t>(), sides[1].get<int64_t>()};
}

QuantisationConfig read_own_config(const ConfigSection& config) {
  const Json type = config.one_of("fmt", "e4m3", {"e4m3", "e4m3fn", "float8_e4m3fn", "e5m2"});
  const at::ScalarType dtype = type == "e5m2" ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
  config.one_of("activation_scheme", "dynamic", {"dynamic", "static"});
  const bool per_tensor = config.get("weight_block_size").is_null();
  return {.formats = {per_tensor ? WeightFormat{Encoding::scaled, dtype}
                                 : read_blocks(config, "weight_block_size", dtype)},
          .power_of_two_scales = config.one_of("scale_fmt", "float", {"float", "ue8m0"}) == "ue8m0"};
}

QuantisationConfig read_compressed_config(const ConfigSection& config) {
  QuantisationConfig result;
  for (const ConfigSection& weights : config.compressed_weights()) {
    weights.one_of("type", "int", {"float"});
    weights.one_of("num_bits", 8, {8});
    weights.one_of("symmetric", true, {true});
    const Json strategy = weights.one_of("strategy", "tensor", {"tensor", "channel", "block"});
    result.formats.push_back(strategy == "block" ? read_blocks(weights, "block_structure", at::kFloat8_e4m3fn)
                                                 : WeightFormat{Encoding::scaled, at::kFloat8_e4m3fn,
                                                                strategy == "channel" ? 1 : 0});
  }
  return result;
}

}  // namespace

class Fp8Codec final : public ScaledCodec {
 public:
  Fp8Codec()
      : ScaledCodec(
            {.encoding = Encoding::scaled,
             .formats = {{"fp8_e4m3", kE4m3}, {"fp8_e5m2", kE5m2}},
             .in_files = "F8_E4M3, F8_E5M2",
             .configs = {{kOwnMethod},
                         {kCompressedTensors, "float-quantized"},
                         {kCompressedTensors, "naive-quantized"}},
             .calibration = {".input_scale", ".activation_scale", ".input_zero_point", ".weight_zero_point",
                             ".k_scale", ".v_scale", ".kv_scale", "_activation_scale"}}) {}

  MatrixTensors in_memory(const WeightFormat& format, int64_t rows, int64_t cols) const override {
    const Blocks blocks(format, rows, cols);
    return {.data = {format.dtype, {rows, cols}}, .scales = {at::kFloat, {blocks.down(), blocks.across()}}};
  }

  bool holds(const TensorSource& tensors, const std::string& name) const override {
    const TensorInfo* data = tensors.find(name);
    return data != nullptr && is_fp8(data->dtype);
  }

  // Codes without scales are a plain weight, unless the config calls for scales.
  StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& config,
                        const std::string& name) const override {
    StoredWeight weight = plain_codec().describe(tensors, config, name);
    const TensorInfo* scales = tensors.find(name + "_scale_inv");
    if (scales == nullptr) scales = tensors.find(name + "_scale");
    if (scales == nullptr) {
      if (config.method.empty() || weight.shape.size() < 2) return weight;
      refuse_tensor(tensors, name,
                    "is fp8 but has neither {0}_scale_inv nor {0}_scale, which config.json's "
                    "quantization_config calls for.",
                    name);
    }
    if (!is_wide_float(scales->dtype) && !is_exponent(scales->dtype)) {
      refuse_tensor(tensors, scales->name, "is {}, which is not a type for scales.",
                    dtype_name(scales->dtype));
    }
    if (weight.shape.size() < 2 || weight.shape.size() > 3 || weight.data.elements() == 0) {
      refuse_tensor(tensors, name, "has scales, but its shape {} is not a matrix's.", weight.shape);
    }
    weight.scales = *scales;
    weight.format = match_scales(tensors, config, weight);
    weight.scale_rule = {is_exponent(scales->dtype) ? at::kFloat : scales->dtype,
                         is_exponent(scales->dtype) || config.power_of_two_scales};
    return weight;
  }

  StoredWeight plan(const std::string& name, const std::vector<int64_t>& shape, const WeightFormat& format,
                    at::ScalarType /*model_dtype*/) const override {
    StoredWeight weight{.name = name, .shape = shape, .format = format, .data = {name, format.dtype, shape}};
    if (format.block_rows == 0) weight.format.block_rows = weight.rows();
    if (format.block_cols == 0) weight.format.block_cols = weight.cols();
    const Blocks blocks(weight.format, weight.rows(), weight.cols());
    weight.scales = {name + "_scale_inv", at::kFloat, {blocks.down(), blocks.across()}};
    if (shape.size() == 3) weight.scales.shape.insert(weight.scales.shape.begin(), shape[0]);
    return weight;
  }

  void read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index,
                   kernels::Matrix& matrix) const override {
    const at::Tensor stored = read_stored_scales(tensors, weight, index);
    const at::Tensor scales = is_exponent(stored.scalar_type()) ? stored.view(at::kFloat8_e8m0fnu) : stored;
    matrix.scales = scales.to(at::kFloat).view({divide_up(matrix.rows, matrix.block_rows), -1});
  }

  void write(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
             const kernels::Matrix& matrix) const override {
    const kernels::Matrix fitted = within_e4m3(matrix);
    const at::ScalarType held = is_exponent(weight.scales.dtype) ? at::kFloat8_e8m0fnu : weight.scales.dtype;
    writer.write(weight.data.name, first, tensor_bytes(fitted.data));
    write_stored_scales(writer, weight, first, fitted.scales.to(held));
  }

  QuantisationConfig read_config(const ConfigSection& config) const override {
    return config.get("quant_method") == Json(kOwnMethod) ? read_own_config(config)
                                                          : read_compressed_config(config);
  }

  // transformers finds scales by their names, and under any other method takes the codes for the weights. The
  // settings are in the words of compressed-tensors.
  ConfigScheme scheme(const StoredWeight& weight) const override {
    Json settings = {{"type", "float"}, {"num_bits", 8}, {"symmetric", true}, {"dynamic", false}};
    if (weight.scales.shape.size() < 2 && weight.scales.elements() == weight.matrices()) {
      settings["strategy"] = "tensor";
    } else if (weight.format.block_rows == 1) {
      settings["strategy"] = "channel";
    } else {
      settings["strategy"] = "block";
      settings["block_structure"] = {weight.format.block_rows, weight.format.block_cols};
    }
    return {weight.scales.name.ends_with("_scale_inv") ? kOwnMethod : kCompressedTensors, settings};
  }

  Json write_config(const StoredWeight& weight, const TensorSource& source,
                    at::ScalarType /*model_dtype*/) const override {
    const auto [method, settings] = scheme(weight);
    if (method == kOwnMethod) {
      if (settings.at("strategy") == "channel") return nullptr;
      return {{"quant_method", method},
              {"fmt", weight.format.dtype == at::kFloat8_e5m2 ? "e5m2" : "e4m3"},
              {"activation_scheme", "dynamic"},
              {"weight_block_size", settings.value("block_structure", Json())},
              {"modules_to_not_convert", Json::array()}};
    }
    Json group = {{"targets", Json::array({"Linear"})}, {"weights", settings}};
    if (source.find(weight.name.substr(0, weight.name.rfind('.')) + ".input_scale") != nullptr) {
      group["input_activations"] = {{"type", "float"},
                                    {"num_bits", 8},
                                    {"symmetric", true},
                                    {"dynamic", false},
                                    {"strategy", "tensor"}};
    }
    return {{"quant_method", method},
            {"format", "float-quantized"},
            {"quantization_status", "compressed"},
            {"config_groups", {{"group_0", group}}},
            {"ignore", Json::array()}};
  }

  std::vector<std::string> skip_keys(const Json& config) const override {
    constexpr const char* kTransformers = "modules_to_not_convert";
    constexpr const char* kVllm = "ignored_layers";  // which vLLM takes where a config has both
    if (config.at("quant_method") != Json(kOwnMethod)) return {"ignore"};
    std::vector<std::string> keys;
    if (!config.contains(kVllm) || !config.value(kTransformers, Json()).is_null())
      keys.emplace_back(kTransformers);
    if (keys.empty() || !config.value(kVllm, Json()).empty()) keys.emplace_back(kVllm);
    return keys;
  }

  std::string obstacle(const WeightFormat& format, const ProjectionFacts& layer) const override {
    if (layer.transposed) return "on a GPU, transformers ignores the scales of GPT-2's Conv1D layers";
    if (layer.fused) return "on a CPU, transformers ignores the scales of fused experts";
    // transformers takes a block to be the shape divided by that of the scales, which is right for a lone
    // short block too. But it joins an expert's gate and up, and expects the scales of the two together.
    const auto fits = [&](int64_t side, int64_t block) {
      return side % block == 0 || (side < block && !layer.expert);
    };
    if (fits(layer.out, format.block_rows) && fits(layer.in, format.block_cols)) return "";
    return fmt::format("transformers misreads matrices that are not whole blocks of {} x {}",
                       format.block_rows, format.block_cols);
  }

  bool has_other_reader(const ProjectionFacts& /*layer*/) const override { return true; }

  // transformers' own decoder takes blocks that divide the matrix, and none of the other layouts.
  PythonDecoder python_decoder(std::span<const StoredWeight* const> stored, const QuantisationConfig& config,
                               bool /*transposed*/) const override {
    const auto blocks = std::ranges::find_if(config.formats, [](const WeightFormat& format) {
      return format.block_rows > 0 && format.block_cols > 0;
    });
    std::set<std::string> decoders;
    for (const StoredWeight* weight : stored) {
      const WeightFormat& format = weight->format;
      const int64_t rows = weight->rows();
      const int64_t cols = weight->cols();
      const bool spans_rows =
          format.block_cols >= cols && (format.block_rows == 1 || format.block_rows >= rows);
      const bool in_blocks = blocks != config.formats.end() &&
                             std::min(blocks->block_rows, rows) == std::min(format.block_rows, rows) &&
                             std::min(blocks->block_cols, cols) == std::min(format.block_cols, cols);
      if (!in_blocks && !spans_rows) decoders.insert("");
      decoders.insert(fmt::format(kDecodeFp8, weight->scales.name.substr(weight->name.size()),
                                  weight->scales.dtype == at::kByte ? ".sub(127).exp2()" : "",
                                  in_blocks
                                      ? fmt::format(kSpreadBlocks, blocks->block_rows, blocks->block_cols)
                                      : "    scales = scales.view(*codes.shape[:-2], -1, 1)\n"));
    }
    if (decoders.size() == 1) return {*decoders.begin()};
    return {"raise NotImplementedError(\"Decode the base's fp8 weights here, or use the merge.\")\n",
            "the base mixes several layouts of fp8 scales, which it cannot decode"};
  }

  std::string python_rounding(const WeightFormat& format) const override {
    return fmt::format(kRoundToFp8, format.dtype == at::kFloat8_e5m2 ? "float8_e5m2" : "float8_e4m3fn",
                       format.block_rows, format.block_cols);
  }
};

template const ScaledCodec& codec_instance<Fp8Codec>();

}  // namespace upcast
