#include "src/model/layers/experts.h"

#include "src/model/layers/expert_linear.h"
#include "src/model/layers/frame.h"
#include "src/model/layers/router.h"

namespace upcast {
namespace {

// Route, dispatch, compute, combine. Between dispatch and combine there is a row for each choice of each
// token, sorted by expert.
class Experts : public Branch {
  struct Record {
    at::Tensor x;
    kernels::Routing routing;
    at::Tensor wide;     // [rows, width], or gate and up
    at::Tensor outputs;  // [rows, the experts' input width]
    at::Tensor latent_in;
    at::Tensor latent_out;
  };

 public:
  Experts(Builder& builder, const ExpertsSpec& spec)
      : outer_(spec.latent > 0 ? spec.latent : builder.spec.hidden),
        width_(spec.width),
        chosen_(spec.router.chosen),
        function_(spec.activation),
        gated_(spec.gated),
        router_(builder, spec),
        up_(builder, spec, ExpertLinear::Kind::up, outer_),
        down_(builder, spec, ExpertLinear::Kind::down, outer_) {
    router_.add_choice_bias(builder, spec);
    const int64_t hidden = builder.spec.hidden;
    if (!spec.input_gain.empty()) gain_ = Gain::of_norm(builder, spec.input_gain, hidden);
    if (spec.latent > 0) {
      TORCH_CHECK(!gain_, "experts take a gain or a latent projection");
      narrow_ = Linear::projections(builder, {spec.module + ".fc1_latent_proj"}, hidden, {outer_},
                                    spec.latent_bias);
      widen_ = Linear::projections(builder, {spec.module + ".fc2_latent_proj"}, outer_, {hidden},
                                   spec.latent_bias);
    }
    builder.facts.describe_distinct("activation", std::to_string(static_cast<int>(function_)));
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& /*shared*/) const override {
    Record record{.x = x, .routing = router_.forward(pass, x)};
    const kernels::Routing& routing = record.routing;
    if (narrow_) record.latent_in = narrow_->forward(pass, x);
    const StagePass sorted = in_order(pass, routing);
    record.wide = up_.forward(sorted, dispatch(pass, record), routing.ends);
    record.outputs = down_.forward(sorted, activate(pass, record.wide), routing.ends);
    at::Tensor y = pass.kernels->combine(record.outputs, routing, /*weighted=*/true, {});
    if (widen_) {
      record.latent_out = y;
      y = widen_->forward(pass, y);
    }
    pass.save(std::move(record));
    return y;
  }

  // The sorted rows and their activation are several times a token's size, so they are computed again.
  at::Tensor backward(const StagePass& pass, const at::Tensor& dy,
                      SharedTensors& /*gradients*/) const override {
    const auto saved = pass.restore<Record>();
    const kernels::Routing& routing = saved.routing;
    const StagePass sorted = in_order(pass, routing);
    const kernels::RoutingGradients gradients =
        pass.kernels->combine_backward(widen_ ? widen_->backward(pass, saved.latent_out, dy) : dy,
                                       saved.outputs, routing, router_.routing_spec(pass), down_.spare(pass));
    const at::Tensor d_activated =
        down_.backward(sorted, down_.needs_input(pass) ? activate(pass, saved.wide) : at::Tensor(),
                       routing.ends, gradients.rows);
    const at::Tensor d_wide =
        pass.kernels->activation_backward(d_activated, saved.wide, function_, gated_, up_.spare(pass));
    const at::Tensor d_rows = up_.backward(
        sorted, up_.needs_input(pass) ? dispatch(pass.untaped(), saved) : at::Tensor(), routing.ends, d_wide);

    const auto through_router = [&] { return router_.backward(pass, saved.x, routing, gradients); };
    if (!gain_ && !narrow_)
      return pass.kernels->combine(d_rows, routing, /*weighted=*/false, through_router());
    const at::Tensor d_in = pass.kernels->combine(d_rows, routing, /*weighted=*/false, {});
    const at::Tensor dx =
        gain_ ? gain_->backward(pass, saved.x, d_in) : narrow_->backward(pass, saved.x, d_in);
    return dx.add_(through_router());
  }

  Footprint footprint(const StagePass& pass) const override {
    const int64_t wide = gated_ ? 2 * width_ : width_;
    const int64_t per_row = pass.bytes(wide + outer_) + up_.footprint(pass).kept + down_.footprint(pass).kept;
    Footprint all{.kept = chosen_ * per_row, .temporary = chosen_ * pass.bytes(wide + width_ + 4 * outer_)};
    if (narrow_) {
      all.kept += pass.bytes(2 * outer_);
      all += narrow_->footprint(pass) + widen_->footprint(pass, /*has_spare=*/false);
    }
    return all + router_.footprint(pass);
  }

  bool keeps_input(const StagePass& /*pass*/) const override { return true; }

 private:
  at::Tensor dispatch(const StagePass& pass, const Record& record) const {
    const at::Tensor in = narrow_ ? record.latent_in : gain_ ? gain_->forward(pass, record.x) : record.x;
    return pass.kernels->dispatch(in, record.routing, up_.spare(pass));
  }

  at::Tensor activate(const StagePass& pass, const at::Tensor& wide) const {
    return pass.kernels->activation_forward(wide, function_, gated_, down_.spare(pass));
  }

  // Only a probe asks which example a sorted row is from.
  StagePass in_order(const StagePass& pass, const kernels::Routing& routing) const {
    if (!pass.probe) return pass;
    const at::Tensor tokens = routing.places.flatten().argsort().floor_divide(chosen_);
    return pass.with_rows(
        {pass.rows.keys.index_select(0, tokens), pass.rows.examples.index_select(0, tokens.cpu())});
  }

  int64_t outer_;  // the width of an expert's input and output
  int64_t width_;
  int64_t chosen_;
  kernels::Activation function_;
  bool gated_;
  Router router_;
  ExpertLinear up_;
  ExpertLinear down_;
  std::optional<Gain> gain_;
  std::optional<Linear> narrow_;
  std::optional<Linear> widen_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const ExpertsSpec& spec) {
  return framed(builder, {.output_norm = spec.output_norm}, std::make_unique<Experts>(builder, spec));
}

}  // namespace upcast
