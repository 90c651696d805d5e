#include "src/model/layers/frame.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sigmoid_backward.h>

#include "kernels/spare.h"
#include "src/model/layers/gate.h"
#include "src/model/layers/linear.h"
#include "src/model/layers/norm.h"

namespace upcast {
namespace {

class Frame : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor ungated;
    at::Tensor gates;  // fp32 [tokens, 1]
  };

 public:
  Frame(Builder& builder, const FrameSpec& spec, std::unique_ptr<Branch> branch)
      : hidden_(builder.spec.hidden),
        branch_(std::move(branch)),
        norm_(Norm::if_any(builder, spec.output_norm, hidden_)) {
    if (!spec.input_gain.empty()) gain_ = Gain::of_norm(builder, spec.input_gain, hidden_);
    if (!spec.output_gate.empty()) {
      gate_ = Linear::unquantised(builder, spec.output_gate, {spec.output_gate + ".weight", {1, hidden_}},
                                  /*bias=*/false, /*in_all_linear=*/true);
    }
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& shared) const override {
    Record record{.x = reads_input(pass) ? x : at::Tensor()};
    at::Tensor y = branch_->forward(pass, gain_ ? gain_->forward(pass, x, pass.dense_spare()) : x, shared);
    if (norm_) y = norm_->forward(pass, y, {}, {pass.dtype()}).out;
    if (gate_) {
      record.gates = gate_->forward(in_fp32(pass), own_fp32_rows(x)).sigmoid();
      record.ungated = y;
      y = y * record.gates.to(pass.dtype());
    }
    pass.save(std::move(record));
    return y;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy, SharedTensors& gradients) const override {
    const auto [x, ungated, gates] = pass.restore<Record>();
    at::Tensor d_branch = dy;
    at::Tensor through_gate;
    if (gate_) {
      const at::Tensor d_gates = (dy * ungated).sum(1, /*keepdim=*/true, at::kFloat);
      through_gate =
          gate_->backward(in_fp32(pass), gate_->needs_input(pass) ? own_fp32_rows(x) : at::Tensor(),
                          at::sigmoid_backward(d_gates, gates));
      d_branch = kernels::empty_rows(dy.size(0), hidden_, pass.dense_spare(), dy.options());
      at::mul_out(d_branch, dy, gates.to(pass.dtype()));
    }
    if (norm_) d_branch = norm_->backward(pass, d_branch, {}, pass.row_format()).rounded;
    at::Tensor dx = branch_->backward(pass, d_branch, gradients);
    if (gain_) dx = gain_->backward(pass, x, dx);
    return gate_ ? dx.add_(through_gate) : dx;
  }

  Footprint footprint(const StagePass& pass) const override {
    Footprint all = branch_->footprint(pass);
    if (gain_ && branch_->keeps_input(pass)) all.kept += pass.bytes(hidden_ + pass.dense_spare());
    if (norm_) all += norm_->footprint(pass.bytes(1));
    if (gate_) {
      all.kept += pass.bytes(hidden_) + kFloatBytes;
      all += gate_->footprint(in_fp32(pass), /*has_spare=*/false);
    }
    return all;
  }

  bool keeps_input(const StagePass& pass) const override {
    return reads_input(pass) || (!gain_ && branch_->keeps_input(pass));
  }
  bool waits(const StagePass& pass) const override { return branch_->waits(pass); }

 private:
  static StagePass in_fp32(const StagePass& pass) { return pass.with_compute(kernels::Compute::fp32); }
  bool reads_input(const StagePass& pass) const {
    return (gain_ && gain_->trains(pass)) || (gate_ && gate_->needs_input(pass));
  }

  int64_t hidden_;
  std::unique_ptr<Branch> branch_;
  std::optional<Norm> norm_;
  std::optional<Gain> gain_;
  std::optional<Linear> gate_;
};

}  // namespace

std::unique_ptr<Branch> framed(Builder& builder, const FrameSpec& spec, std::unique_ptr<Branch> branch) {
  if (spec.input_gain.empty() && !spec.output_norm && spec.output_gate.empty()) return branch;
  return std::make_unique<Frame>(builder, spec, std::move(branch));
}

at::Tensor own_fp32_rows(const at::Tensor& x) {
  return x.to(at::kFloat, /*non_blocking=*/false, /*copy=*/kernels::spare_after(x) > 0,
              at::MemoryFormat::Contiguous);
}

}  // namespace upcast
