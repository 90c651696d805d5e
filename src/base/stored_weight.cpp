#include "src/base/stored_weight.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <array>

#include "kernels/codebooks.h"
#include "src/formats/safetensors.h"
#include "src/support/error.h"

namespace upcast {
namespace {

using kernels::Encoding;

// What bitsandbytes appends to a weight's name.
constexpr const char* kAbsmax = ".absmax";
constexpr const char* kCodebook = ".quant_map";
constexpr const char* kNested = ".nested_absmax";
constexpr const char* kNestedCodebook = ".nested_quant_map";
constexpr const char* kState = ".quant_state.bitsandbytes__nf4";

constexpr int64_t kMaxStateBytes = 4096;
constexpr size_t kOffsetRoom = 24;  // the longest number that JSON needs for a double

bool is_wide_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

bool is_exponent(at::ScalarType dtype) {
  return dtype == at::kByte || dtype == at::kFloat8_e8m0fnu;
}

// In the file; the scales of fused experts are decoded on reading, since their groups may span two experts.
bool stored_nested(const StoredWeight& weight) {
  return weight.format.encoding == Encoding::nf4 && weight.scales.dtype == at::kByte;
}

int64_t blocks_per_matrix(const StoredWeight& weight) {
  return Blocks(weight.format, weight.rows(), weight.cols()).count();
}

template <class... Args>
[[noreturn]] void refuse(const TensorSource& tensors, const std::string& name,
                         fmt::format_string<Args...> format, Args&&... args) {
  throw InputError("{}: tensor {} {}", tensors.location(), name,
                   fmt::format(format, std::forward<Args>(args)...));
}

at::Tensor read_values(const TensorSource& tensors, const TensorInfo& info, int64_t first, int64_t count) {
  at::Tensor values = at::empty({count}, info.dtype);
  tensors.read(info.name, first * values.element_size(), tensor_bytes(values));
  return values;
}

void read_state(const TensorSource& tensors, StoredWeight& weight) {
  const std::string name = weight.data.name + kState;
  const int64_t bytes = tensors.info(name).bytes();
  if (bytes > kMaxStateBytes) refuse(tensors, name, "has {} bytes, too many for a quant_state.", bytes);
  weight.state.resize(bytes);
  tensors.read(name, 0, std::as_writable_bytes(std::span(weight.state)));
  const Json state = parse_json(weight.state, fmt::format("{}: tensor {}", tensors.location(), name));
  const auto field = [&](const char* key, const auto& valid) -> const Json& {
    if (!state.is_object() || !state.contains(key)) refuse(tensors, name, "has no {}.", key);
    if (!valid(state[key]))
      refuse(tensors, name, "has {} {}, which Upcast cannot read.", key, brief(state[key]));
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

void describe_nf4(const TensorSource& tensors, StoredWeight& weight) {
  read_state(tensors, weight);
  const std::string& name = weight.data.name;
  const bool nested = weight.scale_rule.nested_offset.has_value();
  weight.format.nested = nested && weight.shape.size() == 2;
  const int64_t values = c10::multiply_integers(weight.shape);
  if (weight.data.bytes() != divide_up(values, 2)) {
    refuse(tensors, name, "has {} bytes, but NF4 values of shape {} take {}.", weight.data.bytes(),
           weight.shape, divide_up(values, 2));
  }
  if (weight.matrices() > 1 && weight.rows() * weight.cols() % weight.format.block_cols != 0) {
    refuse(tensors, name, "has NF4 blocks that span two experts. Use the model's 16-bit weights.");
  }
  weight.scales = {
      name + kAbsmax, nested ? at::kByte : at::kFloat, {divide_up(values, weight.format.block_cols)}};
  for (const TensorInfo& expected : weight.tensors()) {
    const TensorInfo& found = tensors.info(expected.name);
    if (found.dtype == expected.dtype && found.shape == expected.shape) continue;
    refuse(tensors, found.name, "is {} {}, but its quant_state implies {} {}.", dtype_name(found.dtype),
           found.shape, dtype_name(expected.dtype), expected.shape);
  }
}

// The scales' shape says which of the announced block sizes this tensor has, or that it has one scale per
// matrix or per row. Edge blocks may be short, so a block size cannot be inferred from the shape.
WeightFormat match_scales(const TensorSource& tensors, const QuantisationConfig& config,
                          const StoredWeight& weight) {
  std::vector<WeightFormat> candidates = config.formats;
  if (candidates.empty()) candidates.push_back(WeightFormat::of(Storage::fp8_e4m3));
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
  refuse(tensors, weight.scales.name,
         "has shape {}, which for a weight of shape {} is neither one scale per matrix, one per row, nor the "
         "blocks of config.json's quantization_config.",
         weight.scales.shape, weight.shape);
}

void describe_fp8(const TensorSource& tensors, const QuantisationConfig& config, StoredWeight& weight) {
  const std::string& name = weight.data.name;
  const TensorInfo* scales = tensors.find(name + "_scale_inv");
  if (scales == nullptr) scales = tensors.find(name + "_scale");
  if (scales == nullptr) {
    if (config.method == QuantisationConfig::Method::none || weight.shape.size() < 2) return;
    refuse(tensors, name,
           "is fp8 but has neither {0}_scale_inv nor {0}_scale, which config.json's "
           "quantization_config calls for.",
           name);
  }
  if (!is_wide_float(scales->dtype) && !is_exponent(scales->dtype)) {
    refuse(tensors, scales->name, "is {}, which is not a type for scales.", dtype_name(scales->dtype));
  }
  if (weight.shape.size() < 2 || weight.shape.size() > 3 || weight.data.elements() == 0) {
    refuse(tensors, name, "has scales, but its shape {} is not a matrix's.", weight.shape);
  }
  weight.scales = *scales;
  weight.format = match_scales(tensors, config, weight);
  weight.scale_rule = {is_exponent(scales->dtype) ? at::kFloat : scales->dtype,
                       is_exponent(scales->dtype) || config.power_of_two_scales};
}

template <size_t Size>
void check_codebook(const TensorSource& tensors, const std::string& name,
                    const std::array<float, Size>& ours) {
  std::array<float, Size> stored{};
  tensors.read(name, 0, std::as_writable_bytes(std::span(stored)));
  if (!std::ranges::equal(stored, ours, [](float a, float b) { return std::abs(a - b) <= 1e-6F; })) {
    refuse(tensors, name, "is not bitsandbytes' usual codebook, the only one that Upcast decodes.");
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

// transformers on a GPU, and vLLM, cast all scaled fp8 to e4m3, which ends at 448. That is e5m2's largest
// value over 128, so moving this power of two into the scales makes every code fit.
kernels::Matrix within_e4m3(kernels::Matrix matrix) {
  constexpr float kLargest = 448;
  constexpr float kShift = 128;
  if (matrix.encoding != Encoding::scaled || matrix.data.scalar_type() != at::kFloat8_e5m2) return matrix;
  const at::Tensor codes = matrix.data.to(at::kFloat);
  if (codes.max().item<float>() <= kLargest && codes.min().item<float>() >= -kLargest) return matrix;
  matrix.data = codes.div_(kShift).to(at::kFloat8_e5m2);
  matrix.scales = matrix.scales.mul(kShift);
  return matrix;
}

}  // namespace

int64_t StoredWeight::rows() const {
  return c10::multiply_integers(shape) / std::max<int64_t>(matrices() * cols(), 1);
}

std::vector<TensorInfo> StoredWeight::tensors() const {
  std::vector<TensorInfo> all = {data};
  if (format.encoding != Encoding::plain) all.push_back(scales);
  if (format.encoding != Encoding::nf4) return all;
  all.push_back({data.name + kCodebook, at::kFloat, {16}});
  all.push_back({data.name + kState, at::kByte, {static_cast<int64_t>(state.size())}});
  if (stored_nested(*this)) {
    all.push_back({data.name + kNested, at::kFloat, {divide_up(scales.elements(), kNestedBlock)}});
    all.push_back({data.name + kNestedCodebook, at::kFloat, {256}});
  }
  return all;
}

StoredWeight describe_weight(const TensorSource& tensors, const QuantisationConfig& config,
                             const std::string& name) {
  const TensorInfo& data = tensors.info(name);
  StoredWeight weight{.shape = data.shape, .format = {.dtype = data.dtype}, .data = data};
  if (tensors.find(name + kState) != nullptr) {
    describe_nf4(tensors, weight);
  } else if (is_fp8(data.dtype)) {
    describe_fp8(tensors, config, weight);
  } else if (!is_wide_float(data.dtype)) {
    refuse(tensors, name, "is {}, but a weight must be F32, BF16, F16, F8_E4M3, F8_E5M2, or NF4 with {}{}.",
           dtype_name(data.dtype), name, kState);
  }
  return weight;
}

StoredWeight plan_weight(const std::string& name, const std::vector<int64_t>& shape,
                         const WeightFormat& format, at::ScalarType model_dtype) {
  StoredWeight weight{.shape = shape, .format = format, .data = {name, format.dtype, shape}};
  if (format.encoding == Encoding::scaled) {
    if (format.block_rows == 0) weight.format.block_rows = weight.rows();
    if (format.block_cols == 0) weight.format.block_cols = weight.cols();
    const Blocks blocks(weight.format, weight.rows(), weight.cols());
    weight.scales = {name + "_scale_inv", at::kFloat, {blocks.down(), blocks.across()}};
    if (shape.size() == 3) weight.scales.shape.insert(weight.scales.shape.begin(), shape[0]);
  } else if (format.encoding == Encoding::nf4) {
    const bool nested = weight.format.nested = format.nested && shape.size() == 2;
    const int64_t values = c10::multiply_integers(shape);
    weight.data.shape = {divide_up(values, 2), 1};
    weight.scales = {name + kAbsmax, nested ? at::kByte : at::kFloat, {divide_up(values, format.block_cols)}};
    Json state = {{"quant_type", "nf4"},
                  {"blocksize", format.block_cols},
                  {"dtype", torch_dtype_name(model_dtype)},
                  {"shape", shape}};
    if (nested)
      state.update({{"nested_blocksize", kNestedBlock}, {"nested_dtype", "float32"}, {"nested_offset", 0}});
    weight.state = state.dump() + std::string(nested ? kOffsetRoom : 0, ' ');
  }
  return weight;
}

kernels::Matrix read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index) {
  const WeightFormat& format = weight.format;
  kernels::Matrix matrix{.encoding = format.encoding,
                         .rows = weight.rows(),
                         .cols = weight.cols(),
                         .block_rows = format.block_rows,
                         .block_cols = format.block_cols};
  if (format.encoding == Encoding::plain) return matrix;
  const int64_t blocks = blocks_per_matrix(weight);
  const at::Tensor stored = read_values(tensors, weight.scales, index * blocks, blocks);
  if (format.encoding == Encoding::scaled) {
    const at::Tensor scales = is_exponent(stored.scalar_type()) ? stored.view(at::kFloat8_e8m0fnu) : stored;
    matrix.scales = scales.to(at::kFloat).view({divide_up(matrix.rows, format.block_rows), -1});
    return matrix;
  }
  check_codebook(tensors, weight.data.name + kCodebook, kernels::nf4_codebook());
  matrix.scales = stored;
  if (format.nested) {
    matrix.nested = read_nested(tensors, weight);
  } else if (stored_nested(weight)) {
    const at::Tensor nested = read_nested(tensors, weight);
    matrix.scales = at::empty({blocks}, at::kFloat);
    for (int64_t block = 0; block < blocks; ++block) {
      matrix.scales.data_ptr<float>()[block] =
          kernels::dynamic_codebook(true)[stored.const_data_ptr<uint8_t>()[block]] *
              nested.const_data_ptr<float>()[(index * blocks + block) / kNestedBlock] +
          *weight.scale_rule.nested_offset;
    }
  }
  return matrix;
}

kernels::Matrix read_matrix(const TensorSource& tensors, const StoredWeight& weight, int64_t index) {
  kernels::Matrix matrix = read_scales(tensors, weight, index);
  const int64_t bytes = PackedSizes(weight.format, matrix.rows, matrix.cols).data;
  matrix.data = matrix.encoding == Encoding::nf4 ? at::empty({bytes}, at::kByte)
                                                 : at::empty({matrix.rows, matrix.cols}, weight.format.dtype);
  tensors.read(weight.data.name, index * bytes, tensor_bytes(matrix.data));
  return matrix;
}

void write_matrix(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
                  const kernels::Matrix& values) {
  const kernels::Matrix matrix = within_e4m3(values);
  const std::string& name = weight.data.name;
  const bool nf4 = matrix.encoding == Encoding::nf4;
  writer.write(name, nf4 ? first / 2 : first * matrix.data.element_size(), tensor_bytes(matrix.data));
  if (matrix.encoding == Encoding::plain) return;

  const int64_t index = first / (matrix.rows * matrix.cols);
  const at::Tensor scales =
      matrix.scales.to(!nf4 && is_exponent(weight.scales.dtype) ? at::kFloat8_e8m0fnu : weight.scales.dtype);
  writer.write(weight.scales.name, index * static_cast<int64_t>(scales.nbytes()), tensor_bytes(scales));
  if (!nf4 || index > 0) return;

  const std::string state = state_with_offset(weight, matrix);
  writer.write(name + kState, 0, std::as_bytes(std::span(state)));
  writer.write(name + kCodebook, 0, std::as_bytes(std::span(kernels::nf4_codebook())));
  if (!weight.format.nested) return;
  writer.write(name + kNested, 0, tensor_bytes(matrix.nested).first(matrix.nested.nbytes() - sizeof(float)));
  writer.write(name + kNestedCodebook, 0, std::as_bytes(std::span(kernels::dynamic_codebook(true))));
}

}  // namespace upcast
