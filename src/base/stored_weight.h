// One weight as safetensors files hold it: its values or codes, and the tensors that give their scales.
#pragma once

#include <string>
#include <vector>

#include "src/base/quantisation_config.h"
#include "src/base/quantise.h"
#include "src/formats/tensor_source.h"

namespace upcast {

class ModelWeightsWriter;

struct StoredWeight {
  std::vector<int64_t> shape;  // of the values; [experts, out, in] when experts are fused
  WeightFormat format;         // of each matrix
  TensorInfo data;
  TensorInfo scales;  // fp8: in any floating type, or as a one-byte exponent. NF4: the absmax. Else unnamed
  std::string state;  // NF4: bitsandbytes' quant_state, as JSON text
  ScaleRule scale_rule;

  int64_t matrices() const { return shape.size() == 3 ? shape[0] : 1; }
  int64_t cols() const { return shape.empty() ? 1 : shape.back(); }
  int64_t rows() const;  // of one matrix; a vector is one row
  // Every tensor that makes up the weight.
  std::vector<TensorInfo> tensors() const;
};

// Checks that the tensors fit together. `name` is the one on disk.
StoredWeight describe_weight(const TensorSource& tensors, const QuantisationConfig& config,
                             const std::string& name);

// How the usual tools store a weight of `format`. `model_dtype` is what bitsandbytes is to decode into.
StoredWeight plan_weight(const std::string& name, const std::vector<int64_t>& shape,
                         const WeightFormat& format, at::ScalarType model_dtype);

// Matrix `index` of the weight on the host: all but its data, or whole.
kernels::Matrix read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index);
kernels::Matrix read_matrix(const TensorSource& tensors, const StoredWeight& weight, int64_t index);

// The inverse, for a host matrix whose scales follow the weight's rule. It starts at value `first` of the
// flattened weight; a plain matrix may be any run of values.
void write_matrix(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
                  const kernels::Matrix& values);

}  // namespace upcast
