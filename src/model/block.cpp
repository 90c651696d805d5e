#include "src/model/block.h"

#include <ATen/TensorOperators.h>

#include <ranges>

#include "src/model/branch.h"
#include "src/model/norm.h"

namespace upcast {
namespace {

struct Sublayer {
  std::optional<Norm> before;
  std::unique_ptr<Branch> branch;
  std::optional<Norm> after_branch;
  std::optional<Norm> after_sum;
};

class Block : public Stage {
 public:
  Block(Builder& builder, const BlockSpec& spec) {
    const auto norm = [&](const std::string& name) {
      return Norm::if_named(builder, name, builder.spec.hidden);
    };
    for (const SublayerSpec& sublayer : spec.sublayers) {
      sublayers_.push_back(
          {norm(sublayer.before),
           std::visit([&](const auto& branch) { return make_branch(builder, branch); }, sublayer.branch),
           norm(sublayer.after_branch), norm(sublayer.after_sum)});
    }
  }

  Stream forward(const StagePass& pass, Stream stream) const override {
    // The residual stream is x + pending. The next norm does that addition as it reads them.
    at::Tensor x = std::move(stream.hidden);
    at::Tensor pending;
    for (const Sublayer& sublayer : sublayers_) {
      at::Tensor in;
      if (sublayer.before) {
        const kernels::NormResult normed = sublayer.before->forward(pass, x, pending, pass.dtype());
        x = normed.sum;
        in = normed.out;
      } else {
        if (pending.defined()) x = x + pending;
        in = x.to(pass.dtype());
      }
      pending = sublayer.branch->forward(pass, in, stream);
      if (sublayer.after_branch) pending = sublayer.after_branch->forward(pass, pending, {}, at::kFloat).out;
      if (sublayer.after_sum)
        x = sublayer.after_sum->forward(pass, x, std::exchange(pending, {}), at::kFloat).out;
    }
    stream.hidden = pending.defined() ? x + pending : x;
    return stream;
  }

  Stream backward(const StagePass& pass, Stream gradient) const override {
    at::Tensor& dx = gradient.hidden;
    for (const Sublayer& sublayer : std::views::reverse(sublayers_)) {
      if (sublayer.after_sum) dx = sublayer.after_sum->backward(pass, dx, {});
      const at::Tensor d_branch = sublayer.after_branch ? sublayer.after_branch->backward(pass, dx, {}) : dx;
      const at::Tensor d_in = sublayer.branch->backward(pass, d_branch.to(pass.dtype()), gradient);
      dx = sublayer.before ? sublayer.before->backward(pass, d_in, dx) : dx + d_in;
    }
    return gradient;
  }

 private:
  std::vector<Sublayer> sublayers_;
};

}  // namespace

std::unique_ptr<Stage> make_block(Builder& builder, const BlockSpec& spec) {
  return std::make_unique<Block>(builder, spec);
}

}  // namespace upcast
