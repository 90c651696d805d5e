// One weight as safetensors files hold it: its values or codes, and the tensors that give their scales.
#pragma once

#include <string>
#include <vector>

#include "src/base/codecs/packed_matrix.h"
#include "src/base/codecs/quantisation_config.h"
#include "src/formats/tensor_source.h"

namespace upcast {

class ModelWeightsWriter;

struct StoredWeight {
  std::string name;            // what the files would call it unquantised. A codec may call `data` otherwise
  std::vector<int64_t> shape;  // of the values; [experts, out, in] when experts are fused
  WeightFormat format;         // of each matrix
  TensorInfo data;
  TensorInfo scales;               // if the format has any
  std::vector<TensorInfo> others;  // such as codebooks
  std::string state;               // whatever else the codec needs to write the weight again
  ScaleRule scale_rule;

  int64_t matrices() const { return shape.size() == 3 ? shape[0] : 1; }
  int64_t cols() const { return shape.empty() ? 1 : shape.back(); }
  int64_t rows() const;  // of one matrix; a vector is one row
  // Every tensor that makes up the weight.
  std::vector<TensorInfo> tensors() const;
};

// Whether the files have a tensor `name`, or a codec holds a weight of that name.
bool has_weight(const TensorSource& tensors, const std::string& name);

// Asks the codec that holds the weight. Throws InputError if none does, or if its tensors disagree.
StoredWeight describe_weight(const TensorSource& tensors, const QuantisationConfig& config,
                             const std::string& name);

// The weights with scales whose names start with `prefix`.
std::vector<StoredWeight> scaled_weights(const TensorSource& tensors, const QuantisationConfig& config,
                                         const std::string& prefix);

// Matrix `index` of the weight on the host: all but its data, or whole.
kernels::Matrix read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index);
kernels::Matrix read_matrix(const TensorSource& tensors, const StoredWeight& weight, int64_t index);

}  // namespace upcast
