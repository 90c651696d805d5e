#include "src/model/layers/stack_ends.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "src/model/continuation.h"
#include "src/model/layers/linear.h"
#include "src/model/layers/norm.h"
#include "src/pass/transfer.h"

namespace upcast {
namespace {

struct ProjectionRecord {
  at::Tensor x;
};

std::optional<Linear> projection_if_named(Builder& builder, const std::string& module, int64_t in,
                                          int64_t out) {
  if (module.empty()) return std::nullopt;
  return Linear::projections(builder, {module}, in, {out}, /*bias=*/false);
}

// T5's bucket for each offset of a key from its query, from 1 - longest to longest - 1. Near offsets have a
// bucket each, and far ones share on a logarithmic scale. The arithmetic is fp32, like transformers', because
// some offsets lie exactly on a bucket's edge.
at::Tensor relative_buckets(const ModelSpec& spec, bool causal, int64_t longest) {
  const int64_t buckets = causal ? spec.relative_buckets : spec.relative_buckets / 2;
  const int64_t near = buckets / 2;
  const at::Tensor offset = at::arange(1 - longest, longest, at::kLong);
  const at::Tensor distance = causal ? offset.neg().clamp_min(0) : offset.abs();
  const double range = std::log(static_cast<double>(spec.relative_max_distance) / static_cast<double>(near));
  const at::Tensor far =
      ((distance.clamp_min(near).to(at::kFloat) / near).log() / range * (buckets - near)).to(at::kLong) +
      near;
  const at::Tensor bucket = at::where(distance < near, distance, far.clamp_max(buckets - 1));
  return causal ? bucket : bucket + (offset > 0) * buckets;
}

class SliceLookup : public Stage {
 public:
  SliceLookup(PerSet<const Table*> tokens, size_t slice) : tokens_(std::move(tokens)), slice_(slice) {}

  Activations forward(const StagePass& pass, Activations state) const override {
    const Table& tokens = *pass.own(tokens_);
    if (!tokens.saved) state.hidden = tokens.look_up_slice(pass, slice_, pass.tokens->ids, state.hidden);
    return state;
  }

  Activations backward(const StagePass& /*pass*/, Activations gradient) const override { return gradient; }

 private:
  PerSet<const Table*> tokens_;
  size_t slice_;
};

class StackInput : public Stage {
 public:
  StackInput(Builder& builder, const StackSpec& stack, PerSet<const Table*> tokens)
      : spec_(builder.spec),
        causal_(&stack == &spec_.decoder),
        tokens_(std::move(tokens)),
        project_(projection_if_named(builder, stack.project_in, spec_.table_width, spec_.hidden)) {
    if (!stack.positions.empty())
      positions_ = small_table(builder, stack.positions, spec_.position_rows, spec_.hidden);
    if (!stack.relative_bias.empty())
      bias_ = small_table(builder, stack.relative_bias, spec_.relative_buckets, spec_.relative_heads);
  }

  Activations forward(const StagePass& pass, Activations state) const override {
    const Table& tokens = *pass.own(tokens_);
    at::Tensor x = tokens.forward(pass, pass.tokens->ids, state.hidden);
    if (spec_.embedding_scale != 1) x = x * spec_.embedding_scale;
    if (project_) {
      const at::Tensor narrow = x.to(pass.dtype());
      x = project_->forward(pass, narrow).to(at::kFloat);
      pass.save(ProjectionRecord{narrow});
    }
    if (positions_) x = x + pass.own(*positions_).forward(pass, positions(pass), {});
    pass.probe_forward(tokens.module, "lookup", x);
    state.hidden = x;
    if (bias_) {
      // The rows of this lookup are offsets and not tokens, so a probe attributes them to the first example.
      const Table& bias = pass.own(*bias_);
      const at::Tensor by_offset = bias.forward(pass.with_rows(pass.rows.narrow(0, 1)), buckets(pass), {});
      state.shared.put(kPositionBias, by_offset.t().contiguous(), bias.trains());
    }
    return state;
  }

  Activations backward(const StagePass& pass, Activations gradient) const override {
    if (bias_ && pass.own(*bias_).trains())
      pass.own(*bias_).backward(pass, buckets(pass), gradient.shared.take_gradient(kPositionBias).t());
    at::Tensor dx = gradient.hidden;
    if (positions_) pass.own(*positions_).backward(pass, positions(pass), dx);
    if (project_)
      dx = project_->backward(pass, pass.restore<ProjectionRecord>().x, dx.to(pass.dtype())).to(at::kFloat);
    const Table& tokens = *pass.own(tokens_);
    if (tokens.trains()) tokens.backward(pass, pass.tokens->ids, dx * spec_.embedding_scale);
    return {.shared = std::move(gradient.shared)};
  }

 private:
  at::Tensor positions(const StagePass& pass) const { return pass.tokens->positions + spec_.position_offset; }
  at::Tensor buckets(const StagePass& pass) const {
    const int64_t longest = pass.continuation ? pass.continuation->longest() : pass.tokens->segments.longest;
    return to_device(pass.tokens->ids.device(), relative_buckets(spec_, causal_, longest));
  }

  const ModelSpec& spec_;
  bool causal_;
  PerSet<const Table*> tokens_;
  std::optional<Linear> project_;
  std::optional<PerSet<Table>> positions_;
  std::optional<PerSet<Table>> bias_;
};

class EncoderOutput : public Stage {
 public:
  EncoderOutput(Builder& builder, const StackSpec& stack)
      : norm_(builder, stack.final_norm.value(), builder.spec.hidden) {}

  Activations forward(const StagePass& pass, Activations state) const override {
    Activations next;
    next.shared.put(kEncoderOutput, norm_.forward(pass, state.hidden, state.branch, {pass.dtype()}).out);
    return next;
  }

  Activations backward(const StagePass& pass, Activations gradient) const override {
    return {.hidden = norm_.backward(pass, gradient.shared.take_gradient(kEncoderOutput), {}).sum};
  }

 private:
  Norm norm_;
};

class DecoderOutput : public Stage {
 public:
  DecoderOutput(Builder& builder, const StackSpec& stack)
      : scale_(builder.spec.head_input_scale),
        norm_(Norm::if_any(builder, stack.final_norm, builder.spec.hidden)),
        project_(
            projection_if_named(builder, stack.project_out, builder.spec.hidden, builder.spec.table_width)) {}

  Activations forward(const StagePass& pass, Activations state) const override {
    const StagePass supervised = pass.with_rows(pass.batch->supervised_rows);
    for (at::Tensor* rows : {&state.hidden, &state.branch}) {
      if (rows->defined()) *rows = rows->index_select(0, pass.batch->supervised);
    }
    if (!norm_) state.add_branch();
    at::Tensor x = norm_ ? norm_->forward(supervised, state.hidden, state.branch, {pass.dtype()}).out
                         : state.hidden.to(pass.dtype());
    if (project_) {
      const at::Tensor wide = std::exchange(x, project_->forward(supervised, x));
      pass.save(ProjectionRecord{wide});
    }
    return {.hidden = scaled(pass, x)};
  }

  Activations backward(const StagePass& pass, Activations gradient) const override {
    const StagePass supervised = pass.with_rows(pass.batch->supervised_rows);
    at::Tensor dx = scaled(pass, gradient.hidden);
    if (project_) dx = project_->backward(supervised, pass.restore<ProjectionRecord>().x, dx);
    dx = norm_ ? norm_->backward(supervised, dx, {}).sum : dx.to(at::kFloat);
    return {.hidden = at::zeros({pass.rows.size(), dx.size(1)}, dx.options())
                          .index_add_(0, pass.batch->supervised, dx)};
  }

 private:
  at::Tensor scaled(const StagePass& pass, const at::Tensor& rows) const {
    return scale_ == 1 || pass.adapter->scores ? rows : rows * scale_;
  }

  float scale_;
  std::optional<Norm> norm_;
  std::optional<Linear> project_;
};

}  // namespace

std::unique_ptr<Stage> make_slice_lookup(const PerSet<const Table*>& tokens, size_t slice) {
  return std::make_unique<SliceLookup>(tokens, slice);
}

std::unique_ptr<Stage> make_stack_input(Builder& builder, const StackSpec& stack,
                                        const PerSet<const Table*>& tokens) {
  return std::make_unique<StackInput>(builder, stack, tokens);
}

std::unique_ptr<Stage> make_encoder_output(Builder& builder, const StackSpec& stack) {
  return std::make_unique<EncoderOutput>(builder, stack);
}

std::unique_ptr<Stage> make_decoder_output(Builder& builder, const StackSpec& stack) {
  return std::make_unique<DecoderOutput>(builder, stack);
}

}  // namespace upcast
