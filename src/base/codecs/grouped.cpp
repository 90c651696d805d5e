#include "src/base/codecs/grouped.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/reference/reference.h"

namespace upcast {
namespace {

CodecTraits keeping_scales(CodecTraits traits) {
  traits.keeps_scales = true;
  return traits;
}

void set_nested(const kernels::Matrix& matrix, const ScaleRule& rule) {
  if (matrix.nested.defined()) std::ranges::copy(rule.of_matrix, matrix.nested.data_ptr<float>());
}

}  // namespace

GroupedCodec::GroupedCodec(CodecTraits facts) : ScaledCodec(keeping_scales(std::move(facts))) {}

MatrixTensors GroupedCodec::in_memory(const WeightFormat& format, int64_t rows, int64_t cols) const {
  MatrixTensors tensors{.data = {at::kByte, {rows, divide_up(cols, 2)}},
                        .scales = {scale_dtype(format), {rows, divide_up(cols, format.block_cols)}}};
  if (format.nested) tensors.nested = {at::kFloat, {2}};
  return tensors;
}

void GroupedCodec::read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index,
                               kernels::Matrix& matrix) const {
  matrix.scales =
      read_stored_scales(tensors, weight, index).view(scale_dtype(weight.format)).view({matrix.rows, -1});
  if (weight.format.nested) matrix.nested = at::empty({2}, at::kFloat);
  set_nested(matrix, weight.scale_rule);
}

// `others` is one tensor at most, whose bytes are `state`.
void GroupedCodec::write(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
                         const kernels::Matrix& matrix) const {
  writer.write(weight.data.name, first / 2, tensor_bytes(matrix.data));
  write_stored_scales(writer, weight, first, matrix.scales);
  for (const TensorInfo& other : weight.others)
    writer.write(other.name, 0, std::as_bytes(std::span(weight.state)));
}

void GroupedCodec::quantise(const kernels::Matrix& out, const RowReader& read, const ScaleRule& rule) const {
  const at::Tensor values = read(0, out.rows);
  set_nested(out, rule);
  out.scales.view(-1).copy_(scales_for(at::tensor(block_maxima(WeightFormat::of(out), values)), rule));
  kernels::reference::round_band(out, 0, values, block_scales(out));
}

std::vector<float> GroupedCodec::block_scales(const kernels::Matrix& matrix) const {
  const at::Tensor scales = kernels::reference::group_scales(matrix).contiguous();
  return {scales.const_data_ptr<float>(), scales.const_data_ptr<float>() + scales.numel()};
}

void GroupedCodec::grow_scales(const kernels::Matrix& out, const kernels::Matrix& start,
                               std::vector<float> wanted, const std::function<bool(int64_t)>& /*worth_noise*/,
                               const ScaleRule& rule) const {
  const at::Tensor maxima = at::tensor(wanted);
  const at::Tensor grows = maxima > at::tensor(block_scales(start)).abs() * reach();
  set_nested(out, rule);
  out.scales.view(-1).copy_(at::where(grows, scales_for(maxima, rule), start.scales.view(-1).to(at::kFloat)));
}

// Only for the sizes of a model whose files are not here.
StoredWeight GroupedCodec::plan(const std::string& name, const std::vector<int64_t>& shape,
                                const WeightFormat& format, at::ScalarType /*model_dtype*/) const {
  StoredWeight weight{.name = name, .shape = shape, .format = format, .data = {name, at::kByte}};
  if (format.block_cols == 0) weight.format.block_cols = weight.cols();
  return weight;
}

std::string GroupedCodec::python_rounding(const WeightFormat& format) const {
  throw std::logic_error(fmt::format("model.storage cannot be {}", format.name()));
}

std::string GroupedCodec::obstacle(const WeightFormat& format, const ProjectionFacts& /*layer*/) const {
  return fmt::format("Upcast writes {} only where the base has it", format.name());
}

const TensorInfo& GroupedCodec::require(const TensorSource& tensors, const std::string& name,
                                        const std::string& owner, const std::vector<at::ScalarType>& dtypes) {
  const TensorInfo* found = tensors.find(name);
  if (found == nullptr) refuse_tensor(tensors, owner, "has 4-bit codes, but the files lack {}.", name);
  if (std::ranges::count(dtypes, found->dtype) == 0)
    refuse_tensor(tensors, name, "is {}, and must be {}.", dtype_name(found->dtype),
                  dtype_name(dtypes.front()));
  return *found;
}

void GroupedCodec::refuse_extras(const TensorSource& tensors, const std::string& weight) {
  const std::string module = weight.substr(0, weight.rfind('.'));
  for (const char* leaf : {".weight_zero_point", ".weight_g_idx", ".pre_quant_scale"}) {
    if (tensors.find(module + leaf) == nullptr) continue;
    refuse_tensor(
        tensors, module + leaf,
        "is not supported: Upcast reads symmetric 4-bit weights, in their own order and unsmoothed.");
  }
}

}  // namespace upcast
