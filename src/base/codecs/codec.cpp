#include "src/base/codecs/codec.h"

namespace upcast {

void ScaledCodec::quantise(const kernels::Matrix& out, const RowReader& read, const ScaleRule& rule) const {
  kernels::reference::quantise_rows(out, read, rule);
}

std::vector<float> ScaledCodec::block_scales(const kernels::Matrix& matrix) const {
  const float* scales = matrix.scales.const_data_ptr<float>();
  return {scales, scales + matrix.scales.numel()};
}

void ScaledCodec::grow_scales(const kernels::Matrix& out, const kernels::Matrix& start,
                              std::vector<float> wanted, const std::function<bool(int64_t)>& /*worth_noise*/,
                              const ScaleRule& rule) const {
  const Grid grid(WeightFormat::of(out));
  const std::vector<float> old = block_scales(start);
  auto* scales = out.scales.data_ptr<float>();
  for (size_t block = 0; block < old.size(); ++block)
    scales[block] = wanted[block] != 0 ? fit_scale(grid, wanted[block], rule) : old[block];
}

}  // namespace upcast
