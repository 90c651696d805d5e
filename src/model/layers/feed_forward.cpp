#include "src/model/layers/feed_forward.h"

#include "src/model/layers/linear.h"

namespace upcast {
namespace {

class FeedForward : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor wide;       // [tokens, width], or gate and up side by side
    at::Tensor activated;  // [tokens, width]
  };

 public:
  FeedForward(Builder& builder, const FeedForwardSpec& spec)
      : name_(parent_name(spec.output)),
        width_(spec.width),
        function_(spec.activation),
        gated_(spec.inputs.size() == 2 || spec.fused_gate),
        inputs_(Linear::projections(
            builder, spec.inputs, builder.spec.hidden,
            std::vector<int64_t>(spec.inputs.size(), (spec.fused_gate ? 2 : 1) * spec.width), spec.bias)),
        output_(Linear::projections(builder, {spec.output}, spec.width, {builder.spec.hidden}, spec.bias)) {
    builder.facts.describe_distinct("activation", std::to_string(static_cast<int>(function_)));
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& /*shared*/) const override {
    const at::Tensor wide = inputs_.forward(pass, x);
    const at::Tensor activated = activate(pass, wide);
    pass.probe_forward(name_, "activation", activated);
    at::Tensor y = output_.forward(pass, activated);
    pass.save(Record{.x = inputs_.kept(pass, x),
                     .wide = wide,
                     .activated = keeps_activation(pass) ? activated : at::Tensor()});
    return y;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy,
                      SharedTensors& /*gradients*/) const override {
    auto saved = pass.restore<Record>();
    if (!saved.activated.defined() && output_.needs_input(pass)) saved.activated = activate(pass, saved.wide);
    const at::Tensor d_activated = output_.backward(pass, std::exchange(saved.activated, {}), dy);
    const at::Tensor d_wide =
        pass.kernels->activation_backward(d_activated, saved.wide, function_, gated_, inputs_.spare(pass));
    pass.probe_backward(name_, "activation", d_wide);
    return inputs_.backward(pass, saved.x, d_wide);
  }

  Footprint footprint(const StagePass& pass) const override {
    const int64_t wide = gated_ ? 2 * width_ : width_;
    const int64_t activated = keeps_activation(pass) ? width_ + output_.spare(pass) : 0;
    return Footprint{.kept = pass.bytes(wide + activated), .temporary = pass.bytes(wide + width_)} +
           inputs_.footprint(pass) + output_.footprint(pass);
  }

  bool keeps_input(const StagePass& pass) const override { return inputs_.needs_input(pass); }

 private:
  // The activation is a fifth of what a block keeps. Computing it again costs a CPU almost nothing, and a GPU
  // a quarter of what all of LoRA does.
  bool keeps_activation(const StagePass& pass) const {
    return pass.device != at::kCPU && output_.needs_input(pass);
  }

  at::Tensor activate(const StagePass& pass, const at::Tensor& wide) const {
    return pass.kernels->activation_forward(wide, function_, gated_, output_.spare(pass));
  }

  std::string name_;
  int64_t width_;
  kernels::Activation function_;
  bool gated_;
  Linear inputs_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const FeedForwardSpec& spec) {
  return framed(builder, spec.frame, std::make_unique<FeedForward>(builder, spec));
}

}  // namespace upcast
