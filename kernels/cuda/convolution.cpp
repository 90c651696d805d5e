#include "kernels/cuda/convolution_args.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels::cuda {

void convolve(const at::Tensor& out, const at::Tensor& x, const Convolution& convolution,
              Direction direction) {
  TORCH_CHECK(out.sizes() == x.sizes() && convolution.taps.size(1) == x.size(1) &&
                  convolution.positions.numel() == x.size(0),
              "Cannot convolve ", x.sizes(), " with taps ", convolution.taps.sizes(), " into ", out.sizes());
  const bool backward = direction == Direction::backward;
  launch(ConvolutionArgs{.x = activation_rows(x),
                         .out = activation_rows(out),
                         .taps = floats(convolution.taps),
                         .bias = backward ? nullptr : floats(convolution.bias),
                         .positions = longs(convolution.positions),
                         .tokens = x.size(0),
                         .width = x.size(1),
                         .tap_count = static_cast<int>(convolution.taps.size(0)),
                         .backward = backward});
}

}  // namespace upcast::kernels::cuda
