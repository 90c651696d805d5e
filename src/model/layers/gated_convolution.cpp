#include "src/model/layers/gated_convolution.h"

#include <ATen/ops/empty_like.h>

#include "kernels/spare.h"
#include "src/model/layers/convolution.h"
#include "src/model/layers/gate.h"
#include "src/model/layers/linear.h"

namespace upcast {
namespace {

constexpr kernels::Activation kPlain = kernels::Activation::identity;

class GatedConvolution : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor projected;
    at::Tensor gated;
  };

 public:
  GatedConvolution(Builder& builder, const GatedConvolutionSpec& spec)
      : width_(builder.spec.hidden),
        input_(Linear::projections(builder, {spec.module + ".in_proj"}, width_, {3 * width_}, spec.bias)),
        convolution_(builder, {spec.module + ".conv", spec.taps, spec.bias}, width_),
        output_(Linear::projections(builder, {spec.module + ".out_proj"}, width_, {width_}, spec.bias)) {}

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& /*shared*/) const override {
    const at::Tensor projected = input_.forward(pass, x);
    const at::Tensor mixed = convolution_.forward(pass, apply_gate(pass, before(projected), kPlain));
    const at::Tensor gated = apply_gate(pass, after(projected, mixed), kPlain, output_.spare(pass));
    at::Tensor y = output_.forward(pass, gated);
    pass.save(Record{input_.kept(pass, x), projected, output_.kept(pass, gated)});
    return y;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy,
                      SharedTensors& /*gradients*/) const override {
    const auto [x, projected, gated] = pass.restore<Record>();
    const at::Tensor d_gated = output_.backward(pass, gated, dy);
    const at::Tensor in = apply_gate(pass, before(projected), kPlain);
    const at::Tensor mixed = convolution_.forward(pass.untaped(), in);

    const at::Tensor d_projected =
        kernels::empty_rows(projected.size(0), 3 * width_, input_.spare(pass), projected.options());
    pass.kernels->gate_backward(after(d_projected, d_gated), d_gated.unsqueeze(1), after(projected, mixed),
                                kPlain);
    const at::Tensor d_in = at::empty_like(in);
    convolution_.backward(pass, d_in, in, d_gated);
    pass.kernels->gate_backward(before(d_projected), d_in.unsqueeze(1), before(projected), kPlain);
    return input_.backward(pass, x, d_projected);
  }

  Footprint footprint(const StagePass& pass) const override {
    return Footprint{.kept = pass.bytes(3 * width_), .temporary = pass.bytes(7 * width_)} +
           input_.footprint(pass) + output_.footprint_with_input(pass, width_);
  }

  bool keeps_input(const StagePass& pass) const override { return input_.needs_input(pass); }

 private:
  // The factors of the product before the convolution, and of the one after it.
  kernels::Gated before(const at::Tensor& projected) const {
    return gated_rows(projected.narrow(1, 0, width_), projected.narrow(1, 2 * width_, width_));
  }
  kernels::Gated after(const at::Tensor& projected, const at::Tensor& mixed) const {
    return gated_rows(projected.narrow(1, width_, width_), mixed);
  }

  int64_t width_;
  Linear input_;
  Convolution convolution_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const GatedConvolutionSpec& spec) {
  return std::make_unique<GatedConvolution>(builder, spec);
}

}  // namespace upcast
