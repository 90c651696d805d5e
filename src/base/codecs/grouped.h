// What the formats of 4-bit codes share whose scales each serve a run of one row: MXFP4, NVFP4 and int4.
// They are read and merged back, and nothing is quantised into them while loading.
#pragma once

#include "src/base/codecs/implementation.h"

namespace upcast {

class GroupedCodec : public ScaledCodec {
 public:
  explicit GroupedCodec(CodecTraits facts);

  MatrixTensors in_memory(const WeightFormat& format, int64_t rows, int64_t cols) const override;
  void read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index,
                   kernels::Matrix& matrix) const override;
  void write(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
             const kernels::Matrix& matrix) const override;

  void quantise(const kernels::Matrix& out, const RowReader& read, const ScaleRule& rule) const override;
  std::vector<float> block_scales(const kernels::Matrix& matrix) const override;
  void grow_scales(const kernels::Matrix& out, const kernels::Matrix& start, std::vector<float> wanted,
                   const std::function<bool(int64_t block)>& worth_noise,
                   const ScaleRule& rule) const override;

  // These concern only formats that model.storage or merge.dtype can ask for.
  StoredWeight plan(const std::string& name, const std::vector<int64_t>& shape, const WeightFormat& format,
                    at::ScalarType model_dtype) const override;
  std::string python_rounding(const WeightFormat& format) const override;
  std::string obstacle(const WeightFormat& format, const ProjectionFacts& layer) const override;
  bool has_other_reader(const ProjectionFacts& /*layer*/) const override { return true; }
  // The source's own config stays.
  Json write_config(const StoredWeight& /*weight*/, const TensorSource& /*source*/,
                    at::ScalarType /*model_dtype*/) const override {
    return nullptr;
  }

 protected:
  // Python that defines `nibbles(packed)`, and `e2m1`, the value of each code.
  static constexpr const char* kPythonCodes =
      R"(nibbles = lambda packed: torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
)";

  // The tensor `name`, which `owner` calls for, with one of `dtypes`.
  static const TensorInfo& require(const TensorSource& tensors, const std::string& name,
                                   const std::string& owner, const std::vector<at::ScalarType>& dtypes);
  // Refuses any of the module's tensors that would change what its codes mean.
  static void refuse_extras(const TensorSource& tensors, const std::string& weight);

 private:
  virtual at::ScalarType scale_dtype(const WeightFormat& format) const = 0;
  // The scales for blocks whose largest magnitudes are `maxima`, before rounding to scale_dtype().
  virtual at::Tensor scales_for(const at::Tensor& maxima, const ScaleRule& rule) const = 0;
  // In units of its scale, the magnitude up to which a block is better clamped than rounded anew.
  virtual float reach() const = 0;
};

}  // namespace upcast
