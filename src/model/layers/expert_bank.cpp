#include "src/model/layers/expert_bank.h"

namespace upcast {
namespace {

struct Record {
  at::Tensor wide;  // [rows, width], or gate and up
};

}  // namespace

ExpertBank::ExpertBank(Builder& builder, const ExpertsSpec& spec)
    : count_(spec.count),
      row_width_(spec.latent > 0 ? spec.latent : builder.spec.hidden),
      width_(spec.width),
      function_(spec.activation),
      gated_(spec.gated),
      up_(builder, spec, ExpertLinear::Kind::up, row_width_),
      down_(builder, spec, ExpertLinear::Kind::down, row_width_) {
  builder.facts.experts.push_back(
      {count_, spec.router.chosen, row_width_, (gated_ ? 3 : 2) * width_ * row_width_});
}

at::Tensor ExpertBank::activate(const StagePass& pass, const at::Tensor& wide) const {
  return pass.kernels->activation_forward(wide, function_, gated_, down_.spare(pass));
}

at::Tensor ExpertBank::forward(const StagePass& pass, const at::Tensor& rows, const at::Tensor& ends) const {
  const at::Tensor wide = up_.forward(pass, rows, ends);
  at::Tensor outputs = down_.forward(pass, activate(pass, wide), ends);
  pass.save(Record{wide});
  return outputs;
}

// The activation is several times a token's size, so it is computed again.
at::Tensor ExpertBank::backward(const StagePass& pass, const at::Tensor& d_outputs, const at::Tensor& ends,
                                const std::function<at::Tensor()>& rows) const {
  const at::Tensor wide = pass.restore<Record>().wide;
  const at::Tensor d_activated =
      down_.backward(pass, down_.needs_input(pass) ? activate(pass, wide) : at::Tensor(), ends, d_outputs);
  const at::Tensor d_wide =
      pass.kernels->activation_backward(d_activated, wide, function_, gated_, up_.spare(pass));
  return up_.backward(pass, needs_input(pass) ? rows() : at::Tensor(), ends, d_wide);
}

Footprint ExpertBank::footprint(const StagePass& pass) const {
  const int64_t wide = gated_ ? 2 * width_ : width_;
  return {.kept = pass.bytes(wide) + up_.footprint(pass).kept + down_.footprint(pass).kept,
          .temporary = pass.bytes(wide + width_ + 4 * row_width_)};
}

}  // namespace upcast
