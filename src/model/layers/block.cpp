#include "src/model/layers/block.h"

#include <ATen/TensorOperators.h>

#include <ranges>

#include "kernels/spare.h"
#include "src/model/layers/branch.h"
#include "src/model/layers/norm.h"

namespace upcast {
namespace {

at::Tensor copy_in_format(const at::Tensor& rows, kernels::RowFormat format) {
  return kernels::empty_rows(rows.size(0), rows.size(1), format.spare, rows.options().dtype(format.dtype))
      .copy_(rows);
}

// No copy is made if the kernel that wrote `rows` has already used that format.
at::Tensor in_format(const at::Tensor& rows, kernels::RowFormat format) {
  const bool ready = rows.scalar_type() == format.dtype && kernels::spare_after(rows) >= format.spare;
  return ready ? rows : copy_in_format(rows, format);
}

// SublayerSpec has its equation.
class Sublayer {
 public:
  Sublayer(Builder& builder, const SublayerSpec& spec)
      : hidden_(builder.spec.hidden),
        scale_(spec.residual_scale),
        before_(Norm::if_any(builder, spec.before, hidden_)) {
    for (const BranchSpec& branch : spec.branches) branches_.push_back(branch.build(builder));
    after_branch_ = Norm::if_any(builder, spec.after_branch, hidden_);
    after_sum_ = Norm::if_any(builder, spec.after_sum, hidden_);
    if (scale_ != 1) builder.facts.describe("residual", fmt::format("{:.3e}", scale_));
  }

  void forward(const StagePass& pass, Activations& state) const {
    at::Tensor in;
    if (before_) {
      const kernels::NormResult normed =
          before_->forward(pass, state.hidden, state.branch, pass.row_format());
      state.hidden = normed.sum;
      in = normed.out;
    } else {
      state.add_branch();
      in = in_format(state.hidden,
                     {pass.dtype(), branches_.front()->keeps_input(pass) ? pass.dense_spare() : 0});
    }
    state.branch = sum_of_branches(pass, /*reverse=*/false, [&](const Branch& branch, const StagePass& its) {
      // A branch keeps its low-rank activations in the spare columns of its input, so those cannot be shared.
      const bool copies = &branch != branches_.front().get() && pass.dense_spare() > 0;
      return branch.forward(its, copies ? copy_in_format(in, pass.row_format()) : in, state.shared);
    });
    if (after_branch_) state.branch = after_branch_->forward(pass, state.branch, {}, {}).out;
    if (scale_ != 1) state.branch = state.branch * scale_;
    if (after_sum_)
      state.hidden = after_sum_->forward(pass, state.hidden, std::exchange(state.branch, {}), {}).out;
  }

  void backward(const StagePass& pass, Activations& gradient) const {
    const auto take = [&](const kernels::NormGradient& found) {
      gradient.hidden = found.sum;
      gradient.branch = found.rounded;
    };
    if (after_sum_) take(after_sum_->backward(pass, gradient.hidden, {}, pass.row_format()));
    at::Tensor d_branch = std::exchange(gradient.branch, {});
    if (!d_branch.defined() || after_branch_ || scale_ != 1)
      d_branch = scale_ == 1 ? gradient.hidden : gradient.hidden * scale_;
    if (after_branch_) d_branch = after_branch_->backward(pass, d_branch, {}, pass.row_format()).rounded;
    d_branch = in_format(d_branch, pass.row_format());

    const at::Tensor d_in =
        sum_of_branches(pass, /*reverse=*/true, [&](const Branch& branch, const StagePass& its) {
          return branch.backward(its, d_branch, gradient.shared);
        });
    if (!before_) {
      gradient.hidden = gradient.hidden + d_in;
      return;
    }
    // The norm's kernel can also write the copy in the activation dtype that the previous sublayer's branches
    // take. That sublayer is assumed to be built like this one, and in_format() corrects a wrong guess.
    const bool copy_is_used = !after_branch_ && !after_sum_ && scale_ == 1;
    take(before_->backward(pass, d_in, gradient.hidden,
                           copy_is_used ? pass.row_format() : kernels::RowFormat()));
  }

  Footprint footprint(const StagePass& pass) const {
    Footprint all;
    int64_t inputs = 0;
    for (const auto& branch : branches_) {
      all += branch->footprint(pass);
      inputs += branch->keeps_input(pass) ? 1 : 0;
    }
    if (pass.dense_spare() == 0) inputs = std::min<int64_t>(inputs, 1);
    all.kept += inputs * pass.bytes(hidden_ + pass.dense_spare());
    if (before_) all += before_->footprint(kFloatBytes);
    if (after_branch_) all += after_branch_->footprint(pass.bytes(1));
    if (after_sum_) all += after_sum_->footprint(kFloatBytes);
    all.temporary += 3 * kFloatBytes * hidden_;  // the gradients around the branches
    return all;
  }

 private:
  // The sum of run(branch, pass). If a branch waits for other ranks, the others run meanwhile.
  template <class Run>
  at::Tensor sum_of_branches(const StagePass& pass, bool reverse, const Run& run) const {
    const size_t count = branches_.size();
    if (count == 1) return run(*branches_.front(), pass);
    const size_t waiting =
        std::ranges::find_if(branches_, [&](const auto& branch) { return branch->waits(pass); }) -
        branches_.begin();
    const auto in_turn = [&](size_t turn) { return reverse ? count - 1 - turn : turn; };
    std::vector<at::Tensor> results(count);
    const std::function<void()> run_others = [&] {
      for (size_t turn = 0; turn < count; ++turn) {
        if (in_turn(turn) != waiting) results[in_turn(turn)] = run(*branches_[in_turn(turn)], pass);
      }
    };
    if (waiting < count) {
      StagePass around = pass;
      around.meanwhile = &run_others;
      results[waiting] = run(*branches_[waiting], around);
    } else {
      run_others();
    }
    at::Tensor sum = results[in_turn(0)];
    for (size_t turn = 1; turn < count; ++turn) sum = sum + results[in_turn(turn)];
    return sum;
  }

  int64_t hidden_;
  float scale_;
  std::optional<Norm> before_;
  std::vector<std::unique_ptr<Branch>> branches_;
  std::optional<Norm> after_branch_;
  std::optional<Norm> after_sum_;
};

class Block : public Stage {
 public:
  Block(Builder& builder, const BlockSpec& spec) : scale_name_(spec.output_scale) {
    for (const SublayerSpec& sublayer : spec.sublayers) sublayers_.emplace_back(builder, sublayer);
    if (!scale_name_.empty()) scale_ = builder.buffer(scale_name_, {scale_name_, {1}});
  }

  Activations forward(const StagePass& pass, Activations state) const override {
    for (const Sublayer& sublayer : sublayers_) sublayer.forward(pass, state);
    if (scale_) {
      pass.probe_weight(scale_name_, scale_);
      state.add_branch();
      state.hidden = state.hidden * pass.vector(scale_);
    }
    return state;
  }

  Activations backward(const StagePass& pass, Activations gradient) const override {
    if (scale_) {
      gradient.hidden = gradient.hidden * pass.vector(scale_);
      gradient.branch.reset();
    }
    for (const Sublayer& sublayer : std::views::reverse(sublayers_)) sublayer.backward(pass, gradient);
    return gradient;
  }

  Footprint footprint(const StagePass& pass) const override {
    Footprint all;
    for (const Sublayer& sublayer : sublayers_) all += sublayer.footprint(pass);
    return all;
  }

 private:
  std::deque<Sublayer> sublayers_;
  std::string scale_name_;
  ModuleWeight scale_;
};

}  // namespace

std::unique_ptr<Stage> make_block(Builder& builder, const BlockSpec& spec) {
  return std::make_unique<Block>(builder, spec);
}

int64_t count_projection_weights(const ModelSpec& model, const BlockSpec& block) {
  BaseLayout layout(BaseSource::without_files(), Storage::automatic);
  std::deque<AdapterSet> sets;
  Builder builder{.spec = model, .layout = layout, .sets = sets, .unit = layout.add_unit(block.name)};
  make_block(builder, block);
  int64_t count = 0;
  for (const Weight& weight : layout.weights()) {
    if (weight.request.role == WeightRole::projection) count += weight.rows * weight.cols;
  }
  return count;
}

}  // namespace upcast
