#include "src/model/layers/experts.h"

#include "src/model/layers/expert_exchange.h"
#include "src/model/layers/frame.h"
#include "src/model/layers/router.h"

namespace upcast {
namespace {

// Route, dispatch, compute, combine. Between dispatch and combine there is a row for each choice of each
// token, sorted by expert. If the ranks divide the experts among them, those rows travel.
class Experts : public Branch {
  struct Record {
    at::Tensor x;
    kernels::Routing routing;
    at::Tensor outputs;  // [rows, the experts' input width]
    at::Tensor latent_in;
    at::Tensor latent_out;
  };

 public:
  Experts(Builder& builder, const ExpertsSpec& spec)
      : chosen_(spec.router.chosen), router_(builder, spec), bank_(builder, spec), exchange_(bank_, chosen_) {
    builder.expert_hosts.push_back(&exchange_);
    router_.add_choice_bias(builder, spec);
    const int64_t hidden = builder.spec.hidden;
    const int64_t outer = bank_.row_width();
    if (!spec.input_gain.empty()) gain_ = Gain::of_norm(builder, spec.input_gain, hidden);
    if (spec.latent > 0) {
      TORCH_CHECK(!gain_, "experts take a gain or a latent projection");
      narrow_ =
          Linear::projections(builder, {spec.module + ".fc1_latent_proj"}, hidden, {outer}, spec.latent_bias);
      widen_ =
          Linear::projections(builder, {spec.module + ".fc2_latent_proj"}, outer, {hidden}, spec.latent_bias);
    }
    builder.facts.describe_distinct("activation", std::to_string(static_cast<int>(spec.activation)));
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& /*shared*/) const override {
    Record record{.x = x, .routing = router_.forward(pass, x)};
    const kernels::Routing& routing = record.routing;
    if (narrow_) record.latent_in = narrow_->forward(pass, x);
    const StagePass sorted = in_order(pass, routing);
    record.outputs = pass.experts ? exchange_.forward(sorted, dispatch(pass, record), routing.ends)
                                  : bank_.forward(sorted, dispatch(pass, record), routing.ends);
    at::Tensor y = pass.kernels->combine(record.outputs, routing, /*weighted=*/true, {});
    if (widen_) {
      record.latent_out = y;
      y = widen_->forward(pass, y);
    }
    pass.save(std::move(record));
    return y;
  }

  // The sorted rows are several times a token's size, so they are computed again.
  at::Tensor backward(const StagePass& pass, const at::Tensor& dy,
                      SharedTensors& /*gradients*/) const override {
    const auto saved = pass.restore<Record>();
    const kernels::Routing& routing = saved.routing;
    const StagePass sorted = in_order(pass, routing);
    const kernels::RoutingGradients gradients = pass.kernels->combine_backward(
        widen_ ? widen_->backward(pass, saved.latent_out, dy) : dy, saved.outputs, routing,
        router_.routing_spec(pass), pass.experts ? 0 : bank_.output_spare(pass));
    const auto rows = [&] { return dispatch(pass.untaped(), saved); };
    const at::Tensor d_rows = pass.experts ? exchange_.backward(sorted, gradients.rows, rows)
                                           : bank_.backward(sorted, gradients.rows, routing.ends, rows);

    const auto through_router = [&] { return router_.backward(pass, saved.x, routing, gradients); };
    if (!gain_ && !narrow_)
      return pass.kernels->combine(d_rows, routing, /*weighted=*/false, through_router());
    const at::Tensor d_in = pass.kernels->combine(d_rows, routing, /*weighted=*/false, {});
    const at::Tensor dx =
        gain_ ? gain_->backward(pass, saved.x, d_in) : narrow_->backward(pass, saved.x, d_in);
    return dx.add_(through_router());
  }

  Footprint footprint(const StagePass& pass) const override {
    const Footprint per_row = pass.experts ? exchange_.footprint(pass) : bank_.footprint(pass);
    const int64_t output = pass.bytes(bank_.row_width());
    Footprint all{.kept = chosen_ * (per_row.kept + output), .temporary = chosen_ * per_row.temporary};
    if (narrow_) {
      all.kept += 2 * output;
      all += narrow_->footprint(pass) + widen_->footprint(pass, /*has_spare=*/false);
    }
    return all + router_.footprint(pass);
  }

  bool keeps_input(const StagePass& /*pass*/) const override { return true; }
  bool waits(const StagePass& pass) const override { return pass.experts != nullptr; }

 private:
  at::Tensor dispatch(const StagePass& pass, const Record& record) const {
    const at::Tensor in = narrow_ ? record.latent_in : gain_ ? gain_->forward(pass, record.x) : record.x;
    return pass.kernels->dispatch(in, record.routing, pass.experts ? 0 : bank_.input_spare(pass));
  }

  // Only a probe asks which example a sorted row is from.
  StagePass in_order(const StagePass& pass, const kernels::Routing& routing) const {
    if (!pass.probe) return pass;
    const at::Tensor tokens = routing.places.flatten().argsort().floor_divide(chosen_);
    return pass.with_rows(
        {pass.rows.keys.index_select(0, tokens), pass.rows.examples.index_select(0, tokens.cpu())});
  }

  int64_t chosen_;
  Router router_;
  ExpertBank bank_;
  ExpertExchange exchange_;
  std::optional<Gain> gain_;
  std::optional<Linear> narrow_;
  std::optional<Linear> widen_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const ExpertsSpec& spec) {
  return framed(builder, {.output_norm = spec.output_norm}, std::make_unique<Experts>(builder, spec));
}

}  // namespace upcast
