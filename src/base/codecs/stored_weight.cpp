#include "src/base/codecs/stored_weight.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "src/base/codecs/implementation.h"

namespace upcast {

int64_t StoredWeight::rows() const {
  return c10::multiply_integers(shape) / std::max<int64_t>(matrices() * cols(), 1);
}

std::vector<TensorInfo> StoredWeight::tensors() const {
  std::vector<TensorInfo> all = {data};
  if (format.has_scales()) all.push_back(scales);
  all.insert(all.end(), others.begin(), others.end());
  return all;
}

bool has_weight(const TensorSource& tensors, const std::string& name) {
  return tensors.find(name) != nullptr || std::ranges::any_of(scaled_codecs(), [&](const Codec* codec) {
           return codec->holds(tensors, name);
         });
}

StoredWeight describe_weight(const TensorSource& tensors, const QuantisationConfig& config,
                             const std::string& name) {
  for (const Codec* codec : std::views::reverse(all_codecs())) {
    if (codec->holds(tensors, name)) return codec->describe(tensors, config, name);
  }
  std::vector<std::string> known;
  for (const Codec* codec : all_codecs())
    known.push_back(fmt::format(fmt::runtime(codec->traits.in_files), name));
  known.back().insert(0, "or ");
  refuse_tensor(tensors, name, "is {}, but a weight must be {}.", dtype_name(tensors.info(name).dtype),
                fmt::join(known, ", "));
}

// By name, the codes of a weight come before its scales, which may look like a weight of their own.
std::vector<StoredWeight> scaled_weights(const TensorSource& tensors, const QuantisationConfig& config,
                                         const std::string& prefix) {
  std::vector<StoredWeight> found;
  std::set<std::string> parts;
  for (const TensorInfo& tensor : tensors.tensors()) {
    if (!tensor.name.starts_with(prefix)) continue;
    for (const Codec* codec : scaled_codecs()) {
      const std::string_view suffix = codec->traits.data_suffix;
      const std::string name =
          tensor.name.substr(0, tensor.name.size() - (tensor.name.ends_with(suffix) ? suffix.size() : 0));
      if (parts.contains(tensor.name) || !codec->holds(tensors, name)) continue;
      StoredWeight weight = describe_weight(tensors, config, name);
      for (const TensorInfo& part : weight.tensors()) parts.insert(part.name);
      if (weight.format.has_scales()) found.push_back(std::move(weight));
    }
  }
  return found;
}

kernels::Matrix read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index) {
  const WeightFormat& format = weight.format;
  kernels::Matrix matrix{.encoding = format.encoding,
                         .rows = weight.rows(),
                         .cols = weight.cols(),
                         .block_rows = format.block_rows,
                         .block_cols = format.block_cols};
  if (format.has_scales()) format.scaled_codec().read_scales(tensors, weight, index, matrix);
  return matrix;
}

kernels::Matrix read_matrix(const TensorSource& tensors, const StoredWeight& weight, int64_t index) {
  kernels::Matrix matrix = read_scales(tensors, weight, index);
  const MatrixTensors::Tensor data =
      weight.format.codec().in_memory(weight.format, matrix.rows, matrix.cols).data;
  matrix.data = at::empty(data.shape, data.dtype);
  tensors.read(weight.data.name, index * static_cast<int64_t>(matrix.data.nbytes()),
               tensor_bytes(matrix.data));
  return matrix;
}

}  // namespace upcast
