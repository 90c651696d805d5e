// bitsandbytes' NF4: 4-bit codes, and an absmax for each block of the flattened matrix. With double
// quantisation ("nested") the absmax are 8-bit codes themselves. StoredWeight::state is the quant_state.
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>

#include "kernels/codebook_search.h"
#include "kernels/codebooks.h"
#include "src/base/codecs/implementation.h"

namespace upcast {
namespace {

using kernels::Encoding;
using kernels::kNestedBlock;

constexpr std::string_view kMethod = "bitsandbytes";
constexpr WeightFormat kNf4{Encoding::nf4, at::kByte, 0, 64, true};

// What bitsandbytes appends to a weight's name.
constexpr const char* kAbsmax = ".absmax";
constexpr const char* kCodebook = ".quant_map";
constexpr const char* kNested = ".nested_absmax";
constexpr const char* kNestedCodebook = ".nested_quant_map";
constexpr const char* kState = ".quant_state.bitsandbytes__nf4";

constexpr int64_t kMaxStateBytes = 4096;
constexpr size_t kOffsetRoom = 24;  // the longest number that JSON needs for a double

constexpr const char* kNf4OnLoad = R"(nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
)";

constexpr const char* kNf4Layers = R"(for layer in base.modules():
    if isinstance(layer, bnb.nn.Linear4bit):
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
)";

// As one row, because bitsandbytes' CPU decoder goes wrong where a block crosses rows.
constexpr const char* kDecodeNf4 = R"(for name in [name for name in weights if name + ".absmax" in weights]:
    parts = {{key: weights.pop(key) for key in list(weights) if key.startswith(name + ".")}}
    state = bnb.functional.QuantState.from_dict(parts, "cpu")
    shape, state.shape, state.dtype = state.shape, torch.Size([1, state.shape.numel()]), dtype
    weights[name] = bnb.functional.dequantize_4bit(weights[name], state).view(shape){}
)";

constexpr const char* kRoundToNf4 =
    R"(            packed = bnb.functional.quantize_4bit(matrix.reshape(1, -1), quant_type="nf4", compress_statistics=True)
            matrix.copy_(bnb.functional.dequantize_4bit(*packed).view(matrix.shape))
)";

// In the file. The scales of fused experts are decoded on reading, since their groups may span two experts.
bool stored_nested(const StoredWeight& weight) {
  return weight.scales.dtype == at::kByte;
}

// Sets every tensor but the codes, from the weight's shape, block size and state.
void name_tensors(StoredWeight& weight, bool nested) {
  const std::string& name = weight.name;
  const int64_t blocks = divide_up(c10::multiply_integers(weight.shape), weight.format.block_cols);
  weight.scales = {name + kAbsmax, nested ? at::kByte : at::kFloat, {blocks}};
  weight.others.push_back({name + kCodebook, at::kFloat, {16}});
  weight.others.push_back({name + kState, at::kByte, {std::ssize(weight.state)}});
  if (!nested) return;
  weight.others.push_back({name + kNested, at::kFloat, {divide_up(blocks, kNestedBlock)}});
  weight.others.push_back({name + kNestedCodebook, at::kFloat, {256}});
}

void read_state(const TensorSource& tensors, StoredWeight& weight) {
  const std::string name = weight.data.name + kState;
  const int64_t bytes = tensors.info(name).bytes();
  if (bytes > kMaxStateBytes)
    refuse_tensor(tensors, name, "has {} bytes, too many for a quant_state.", bytes);
  weight.state.resize(bytes);
  tensors.read(name, 0, std::as_writable_bytes(std::span(weight.state)));
  const Json state = parse_json(weight.state, fmt::format("{}: tensor {}", tensors.location(), name));
  const auto field = [&](const char* key, const auto& valid) -> const Json& {
    if (!state.is_object() || !state.contains(key)) refuse_tensor(tensors, name, "has no {}.", key);
    if (!valid(state[key]))
      refuse_tensor(tensors, name, "has {} {}, which Upcast cannot read.", key, brief(state[key]));
    return state[key];
  };
  const auto is_size = [](const Json& size) {
    return size.is_number_integer() && size > 0 && size < 1 << 20;
  };
  field("quant_type", [](const Json& type) { return type == "nf4"; });
  field("shape", [&](const Json& shape) {
    return shape.is_array() && (shape.size() == 2 || shape.size() == 3) &&
           std::all_of(shape.begin(), shape.end(), is_size);
  }).get_to(weight.shape);
  weight.format = {Encoding::nf4, at::kByte};
  field("blocksize", [&](const Json& size) {
    return is_size(size) && size >= 32 && size <= 4096 && std::has_single_bit(size.get<uint64_t>());
  }).get_to(weight.format.block_cols);
  if (!state.contains("nested_offset")) return;
  field("nested_blocksize", [](const Json& size) { return size == kNestedBlock; });
  weight.scale_rule.nested_offset =
      field("nested_offset", [](const Json& offset) { return offset.is_number(); }).get<float>();
}

template <size_t Size>
void check_codebook(const TensorSource& tensors, const std::string& name,
                    const std::array<float, Size>& ours) {
  std::array<float, Size> stored{};
  tensors.read(name, 0, std::as_writable_bytes(std::span(stored)));
  if (!std::ranges::equal(stored, ours, [](float a, float b) { return std::abs(a - b) <= 1e-6F; })) {
    refuse_tensor(tensors, name, "is not bitsandbytes' usual codebook, the only one that Upcast decodes.");
  }
}

at::Tensor read_nested(const TensorSource& tensors, const StoredWeight& weight) {
  check_codebook(tensors, weight.data.name + kNestedCodebook, kernels::dynamic_codebook(true));
  const int64_t groups = divide_up(weight.scales.elements(), kNestedBlock);
  at::Tensor nested = at::empty({groups + 1}, at::kFloat);
  tensors.read(weight.data.name + kNested, 0, tensor_bytes(nested).first(groups * sizeof(float)));
  nested.data_ptr<float>()[groups] = *weight.scale_rule.nested_offset;
  return nested;
}

// The header of the file has fixed the state's length by now; JSON allows the spaces that fill it.
std::string state_with_offset(const StoredWeight& weight, const kernels::Matrix& matrix) {
  if (!weight.format.nested || weight.scale_rule.nested_offset) return weight.state;
  Json state = parse_json(weight.state, weight.data.name);
  const float offset = matrix.nested.const_data_ptr<float>()[matrix.nested.numel() - 1];
  if (!std::isfinite(offset)) {
    throw NumericalError("{} holds a value that is not finite, which NF4 cannot store.", weight.data.name);
  }
  state["nested_offset"] = offset;
  return fmt::format("{:<{}}", state.dump(), weight.state.size());
}

// The absmax of the blocks from `first` on, whose 8-bit `codes` are given. `nested` is as in kernels::Matrix.
std::vector<float> decode_scales(const at::Tensor& codes, const at::Tensor& nested, int64_t first) {
  const auto& codebook = kernels::dynamic_codebook(true);
  const auto* code = codes.const_data_ptr<uint8_t>();
  const auto* reach = nested.const_data_ptr<float>();
  const float offset = reach[nested.numel() - 1];
  std::vector<float> scales(codes.numel());
  for (int64_t block = 0; block < std::ssize(scales); ++block)
    scales[block] = codebook[code[block]] * reach[(first + block) / kNestedBlock] + offset;
  return scales;
}

// Raises the scales of a double-quantised matrix to at least `wanted`, where that is not 0.
void raise_nested_scales(const kernels::Matrix& matrix, std::span<const float> wanted) {
  const auto& codebook = kernels::dynamic_codebook(true);
  const std::vector<float> old = decode_scales(matrix.scales, matrix.nested, 0);
  auto* codes = matrix.scales.data_ptr<uint8_t>();
  auto* nested = matrix.nested.data_ptr<float>();
  const float offset = nested[matrix.nested.numel() - 1];
  for (size_t first = 0; first < wanted.size(); first += kNestedBlock) {
    const size_t end = std::min<size_t>(wanted.size(), first + kNestedBlock);
    float& reach = nested[first / kNestedBlock];
    const float needed = std::ranges::max(wanted.subspan(first, end - first)) - offset;
    const bool widened = needed > reach;
    if (widened) reach = needed;
    for (size_t block = first; block < end; ++block) {
      if (widened) codes[block] = kernels::nearest_code<256>(codebook.data(), (old[block] - offset) / reach);
      if (wanted[block] == 0) continue;
      while (codes[block] < 255 && codebook[codes[block]] * reach + offset < wanted[block]) ++codes[block];
    }
  }
}

}  // namespace

class Nf4Codec final : public ScaledCodec {
 public:
  Nf4Codec()
      : ScaledCodec({.encoding = Encoding::nf4,
                     .formats = {{"nf4", kNf4}},
                     .in_files = "NF4 with {}.quant_state.bitsandbytes__nf4",
                     .always_out_by_in = true,
                     .configs = {{kMethod}},
                     .layers = PythonLayers{kNf4OnLoad, "nf4.llm_int8_skip_modules",
                                            "quantization_config=nf4", kNf4Layers}}) {}

  MatrixTensors in_memory(const WeightFormat& format, int64_t rows, int64_t cols) const override {
    const int64_t blocks = divide_up(rows * cols, format.block_cols);
    MatrixTensors tensors{.data = {at::kByte, {divide_up(rows * cols, 2)}},
                          .scales = {format.nested ? at::kByte : at::kFloat, {blocks}}};
    if (format.nested) tensors.nested = {at::kFloat, {divide_up(blocks, kNestedBlock) + 1}};
    return tensors;
  }

  bool holds(const TensorSource& tensors, const std::string& name) const override {
    return tensors.find(name) != nullptr && tensors.find(name + kState) != nullptr;
  }

  StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& /*config*/,
                        const std::string& name) const override {
    StoredWeight weight{.name = name, .data = tensors.info(name)};
    read_state(tensors, weight);
    const bool nested = weight.scale_rule.nested_offset.has_value();
    weight.format.nested = nested && weight.shape.size() == 2;
    const int64_t values = c10::multiply_integers(weight.shape);
    if (weight.data.bytes() != divide_up(values, 2)) {
      refuse_tensor(tensors, name, "has {} bytes, but NF4 values of shape {} take {}.", weight.data.bytes(),
                    weight.shape, divide_up(values, 2));
    }
    if (weight.matrices() > 1 && weight.rows() * weight.cols() % weight.format.block_cols != 0) {
      refuse_tensor(tensors, name, "has NF4 blocks that span two experts. Use the model's 16-bit weights.");
    }
    name_tensors(weight, nested);
    for (const TensorInfo& expected : weight.tensors()) {
      const TensorInfo& found = tensors.info(expected.name);
      if (found.dtype == expected.dtype && found.shape == expected.shape) continue;
      refuse_tensor(tensors, found.name, "is {} {}, but its quant_state implies {} {}.",
                    dtype_name(found.dtype), found.shape, dtype_name(expected.dtype), expected.shape);
    }
    return weight;
  }

  StoredWeight plan(const std::string& name, const std::vector<int64_t>& shape, const WeightFormat& format,
                    at::ScalarType model_dtype) const override {
    StoredWeight weight{.name = name,
                        .shape = shape,
                        .format = format,
                        .data = {name, at::kByte, {divide_up(c10::multiply_integers(shape), 2), 1}}};
    const bool nested = weight.format.nested = format.nested && shape.size() == 2;
    Json state = {{"quant_type", "nf4"},
                  {"blocksize", format.block_cols},
                  {"dtype", torch_dtype_name(model_dtype)},
                  {"shape", shape}};
    if (nested)
      state.update({{"nested_blocksize", kNestedBlock}, {"nested_dtype", "float32"}, {"nested_offset", 0}});
    weight.state = state.dump() + std::string(nested ? kOffsetRoom : 0, ' ');
    name_tensors(weight, nested);
    return weight;
  }

  void read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index,
                   kernels::Matrix& matrix) const override {
    matrix.scales = read_stored_scales(tensors, weight, index);
    check_codebook(tensors, weight.name + kCodebook, kernels::nf4_codebook());
    if (weight.format.nested) {
      matrix.nested = read_nested(tensors, weight);
    } else if (stored_nested(weight)) {
      const int64_t blocks = matrix.scales.numel();
      const std::vector<float> scales =
          decode_scales(matrix.scales, read_nested(tensors, weight), index * blocks);
      matrix.scales = at::empty({blocks}, at::kFloat);
      std::ranges::copy(scales, matrix.scales.data_ptr<float>());
    }
  }

  void write(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
             const kernels::Matrix& matrix) const override {
    const std::string& name = weight.name;
    writer.write(name, first / 2, tensor_bytes(matrix.data));
    write_stored_scales(writer, weight, first, matrix.scales.to(weight.scales.dtype));
    if (first > 0) return;  // fused experts share the rest

    const std::string state = state_with_offset(weight, matrix);
    writer.write(name + kState, 0, std::as_bytes(std::span(state)));
    writer.write(name + kCodebook, 0, std::as_bytes(std::span(kernels::nf4_codebook())));
    if (!weight.format.nested) return;
    writer.write(name + kNested, 0,
                 tensor_bytes(matrix.nested).first(matrix.nested.nbytes() - sizeof(float)));
    writer.write(name + kNestedCodebook, 0, std::as_bytes(std::span(kernels::dynamic_codebook(true))));
  }

  QuantisationConfig read_config(const ConfigSection& config) const override {
    config.one_of("load_in_8bit", false, {false});
    config.one_of("bnb_4bit_quant_type", "fp4", {"nf4"});
    WeightFormat format = kNf4;
    format.nested = config.one_of("bnb_4bit_use_double_quant", false, {false, true}).get<bool>();
    return {.formats = {format}};
  }

  // Each weight's quant_state has its settings, so one config suits any mix of them.
  ConfigScheme scheme(const StoredWeight& /*weight*/) const override { return {kMethod}; }

  Json write_config(const StoredWeight& weight, const TensorSource& /*source*/,
                    at::ScalarType model_dtype) const override {
    return {{"quant_method", kMethod},
            {"load_in_4bit", true},
            {"load_in_8bit", false},
            {"bnb_4bit_quant_type", "nf4"},
            {"bnb_4bit_use_double_quant", weight.format.nested},
            {"bnb_4bit_compute_dtype", torch_dtype_name(model_dtype)},
            {"bnb_4bit_quant_storage",
             weight.data.dtype == at::kByte ? "uint8" : torch_dtype_name(weight.data.dtype)},
            {"llm_int8_skip_modules", Json::array()}};
  }

  std::vector<std::string> skip_keys(const Json& /*config*/) const override {
    return {"llm_int8_skip_modules"};
  }

  std::vector<float> block_scales(const kernels::Matrix& matrix) const override {
    return matrix.nested.defined() ? decode_scales(matrix.scales, matrix.nested, 0)
                                   : ScaledCodec::block_scales(matrix);
  }

  // A double-quantised scale moves in steps of about 0.5%, and takes every value of its block along. That is
  // usually more error than leaving the block's largest value where it is.
  void grow_scales(const kernels::Matrix& out, const kernels::Matrix& start, std::vector<float> wanted,
                   const std::function<bool(int64_t)>& worth_noise, const ScaleRule& rule) const override {
    if (!out.nested.defined())
      return ScaledCodec::grow_scales(out, start, std::move(wanted), worth_noise, rule);
    for (int64_t block = 0; block < std::ssize(wanted); ++block) {
      if (wanted[block] != 0 && !worth_noise(block)) wanted[block] = 0;
    }
    out.scales.copy_(start.scales);
    out.nested.copy_(start.nested);
    raise_nested_scales(out, wanted);
  }

  WeightFormat with_fp32_scales(const WeightFormat& format) const override {
    WeightFormat single = format;
    single.nested = false;
    return single;
  }

  std::string obstacle(const WeightFormat& format, const ProjectionFacts& layer) const override {
    if (layer.expert) return "transformers has no NF4 experts";
    if (layer.in % format.block_cols == 0) return "";
    return fmt::format("on a CPU, bitsandbytes misreads rows that are not whole blocks of {}",
                       format.block_cols);
  }

  bool has_other_reader(const ProjectionFacts& layer) const override {
    return !layer.fused && !layer.t5_output;
  }

  PythonDecoder python_decoder(std::span<const StoredWeight* const> /*stored*/,
                               const QuantisationConfig& /*config*/, bool transposed) const override {
    return {fmt::format(kDecodeNf4, transposed ? ".T" : "")};
  }

  std::string python_rounding(const WeightFormat& /*format*/) const override { return kRoundToNf4; }
};

template const ScaledCodec& codec_instance<Nf4Codec>();

}  // namespace upcast
