#include "src/model/layers/attention.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/ranges.h>

#include <array>

#include "kernels/spare.h"
#include "src/model/layers/linear.h"
#include "src/model/layers/norm.h"

namespace upcast {
namespace {

// The QK norm and RoPE of the queries, or of the keys. Either may be absent.
class HeadTransform {
 public:
  HeadTransform(Builder& builder, const AttentionLayerSpec& spec, const std::optional<NormSpec>& norm,
                int64_t heads)
      : width_(heads * spec.head_dim),
        norm_(Norm::if_any(builder, norm, spec.norms_span_heads ? width_ : spec.head_dim)),
        rope_(spec.rope),
        may_fuse_(rope_ && norm && norm->affine && !norm->centered && !spec.norms_span_heads) {}

  // Applies the norm unless the RoPE kernel will, and returns that kernel's arguments. `x` is
  // [tokens, heads, head_dim], and is overwritten unless backward needs it.
  kernels::HeadRotation start_forward(const StagePass& pass, const at::Tensor& x) const {
    at::Tensor in = x;
    if (norm_ && !fused(pass)) in = norm_->forward(pass, flat(x), {}, {x.scalar_type()}).out.view(x.sizes());
    if (fused(pass) && pass.probe) probe_norm(pass, x);
    return {
        .out = fused(pass) ? at::empty(x.sizes(), x.options()) : in, .in = in, .rotation = rotation(pass)};
  }

  // What backward needs of `x`.
  at::Tensor kept(const StagePass& pass, const at::Tensor& x) const { return fused(pass) ? x : at::Tensor(); }

  // Without a norm it works in place.
  Footprint footprint(const StagePass& pass) const {
    if (!norm_) return {};
    const int64_t by_norm =
        fused(pass) ? 0 : norm_->footprint(pass.bytes(1)).kept * (width_ / norm_->width());
    return {.kept = pass.bytes(width_) + by_norm};
  }

  kernels::Rotation rotation(const StagePass& pass) const {
    if (!rope_) return {};
    kernels::Rotation rotation = pass.tokens->rotations[*rope_];
    if (fused(pass)) {
      const kernels::NormWeights weights = norm_->weights(pass);
      rotation.gain = weights.gain;
      rotation.eps = weights.eps;
      rotation.gain_offset = weights.gain_offset;
    }
    return rotation;
  }

  // In place, after the RoPE kernel's backward.
  void finish_backward(const StagePass& pass, const at::Tensor& gradient) const {
    if (norm_ && !fused(pass))
      gradient.copy_(norm_->backward(pass, flat(gradient), {}).sum.view(gradient.sizes()));
  }

 private:
  // The RoPE kernel can apply an RMSNorm to each head, but gives its gain no gradient.
  bool fused(const StagePass& pass) const { return may_fuse_ && !norm_->trains(pass); }
  at::Tensor flat(const at::Tensor& x) const { return x.contiguous().view({-1, norm_->width()}); }

  // A probe cannot see into the RoPE kernel, so the norm also runs alone, and its result is dropped.
  void probe_norm(const StagePass& pass, const at::Tensor& x) const {
    StagePass untaped = pass;
    untaped.tape = nullptr;
    norm_->forward(untaped, flat(x), {}, {x.scalar_type()});
  }

  int64_t width_;
  std::optional<Norm> norm_;
  std::optional<size_t> rope_;
  bool may_fuse_;
};

void note_facts(Builder& builder, const AttentionLayerSpec& spec) {
  LayerFacts& facts = builder.facts;
  facts.mixer_kinds.attention.insert({.heads = spec.heads,
                                      .kv_heads = spec.kv_heads,
                                      .head_dim = spec.head_dim,
                                      .causal = spec.causal,
                                      .cross = spec.cross,
                                      .window = spec.window > 0,
                                      .softcap = spec.softcap > 0,
                                      .bias = spec.position_bias});
  facts.describe_distinct("sizes", fmt::format("{} {} {} {} {}", builder.spec.vocabulary, builder.spec.hidden,
                                               spec.heads, spec.kv_heads, spec.head_dim));
  facts.describe("attention", fmt::format("{:.3e} {} {:.3e}", spec.scale, spec.window, spec.softcap));
  if (!spec.rope) return;
  const RopeSpec& rope = builder.spec.ropes.at(*spec.rope);
  facts.describe("rope", fmt::format("{:.3e} {:.3e}", rope.magnitude, fmt::join(rope.frequencies, " ")));
}

class Attention : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor encoder_output;
    at::Tensor raw_q;  // before a fused norm
    at::Tensor raw_k;
    kernels::Qkv qkv;  // as the attention kernel took them
    kernels::AttentionResult result;
    at::Tensor bias;
    bool bias_trains;
  };

 public:
  Attention(Builder& builder, const AttentionLayerSpec& spec)
      : spec_(spec),
        name_(spec.output.substr(0, spec.output.rfind('.'))),
        query_width_(spec.heads * spec.head_dim),
        key_width_(spec.kv_heads * spec.head_dim),
        inputs_(inputs_of(builder, 0, spec.cross ? 1 : 3)),
        from_encoder_(spec.cross ? std::optional(inputs_of(builder, 1, 3)) : std::nullopt),
        queries_(builder, spec, spec.query_norm, spec.heads),
        keys_(builder, spec, spec.key_norm, spec.kv_heads),
        output_(Linear::projections(builder, {spec.output}, query_width_, {builder.spec.hidden},
                                    spec.output_bias)) {
    note_facts(builder, spec);
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& shared) const override {
    const at::Tensor encoder_output = spec_.cross ? shared.get(kEncoderOutput) : at::Tensor();
    const at::Tensor q_rows = inputs_.forward(pass, x);
    const kernels::Qkv raw =
        split(q_rows, spec_.cross ? from_encoder_->forward(over_encoder(pass), encoder_output) : q_rows);
    const std::array rotated{queries_.start_forward(pass, raw.q), keys_.start_forward(pass, raw.k)};
    if (spec_.rope) pass.kernels->rotate_heads(rotated, kernels::Direction::forward);
    const kernels::Qkv qkv{rotated[0].out, rotated[1].out, raw.v};

    const at::Tensor bias = spec_.position_bias ? shared.get(kPositionBias) : at::Tensor();
    const kernels::AttentionResult result =
        pass.kernels->attention_forward(*pass.context, qkv, attention(pass, bias));
    pass.probe_forward(name_, "attention", result.out);
    at::Tensor y = output_.forward(pass, result.out.flatten(1));
    pass.save(Record{.x = keeps_input(pass) ? x : at::Tensor(),
                     .encoder_output = encoder_output,
                     .raw_q = queries_.kept(pass, raw.q),
                     .raw_k = keys_.kept(pass, raw.k),
                     .qkv = qkv,
                     .result = result,
                     .bias = bias,
                     .bias_trains = spec_.position_bias && shared.needs_gradient(kPositionBias)});
    return y;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy, SharedTensors& gradients) const override {
    const auto saved = pass.restore<Record>();
    const at::Tensor& out = saved.result.out;
    const at::Tensor d_out = output_.backward(pass, out.flatten(1), dy).view(out.sizes());
    at::Tensor d_bias;
    if (saved.bias_trains) {
      at::Tensor& sum = gradients.gradient(kPositionBias);
      d_bias = sum = sum.defined() ? sum : at::zeros_like(saved.bias);
    }
    const kernels::Qkv found = pass.kernels->attention_backward(*pass.context, d_bias, d_out, saved.qkv,
                                                                saved.result, attention(pass, saved.bias));

    // One kernel undoes RoPE, and packs the three gradients into the rows that the projections' backward
    // takes.
    const auto buffer = [&](const at::Tensor& like, int64_t width, const Linear& linear) {
      return kernels::empty_rows(like.size(0), width, linear.spare(pass), like.options());
    };
    const at::Tensor d_q_rows =
        buffer(saved.qkv.q, query_width_ + (spec_.cross ? 0 : 2 * key_width_), inputs_);
    const at::Tensor d_kv_rows = spec_.cross ? buffer(saved.qkv.k, 2 * key_width_, *from_encoder_) : d_q_rows;
    const kernels::Qkv packed = split(d_q_rows, d_kv_rows);
    pass.kernels->rotate_heads(
        std::array<kernels::HeadRotation, 3>{{{packed.q, found.q, saved.raw_q, queries_.rotation(pass)},
                                              {packed.k, found.k, saved.raw_k, keys_.rotation(pass)},
                                              {packed.v, found.v}}},
        kernels::Direction::backward);
    keys_.finish_backward(pass, packed.k);
    queries_.finish_backward(pass, packed.q);
    pass.probe_backward(name_, "attention", d_q_rows);

    if (spec_.cross) {
      gradients.add_gradient(kEncoderOutput,
                             from_encoder_->backward(over_encoder(pass), saved.encoder_output, d_kv_rows));
    }
    return inputs_.backward(pass, saved.x, d_q_rows);
  }

  Footprint footprint(const StagePass& pass) const override {
    const int64_t qkv_and_out = 2 * query_width_ + 2 * key_width_;
    // A GPU kernel keeps each head's log-sum-exp, and the CPU's keeps the maximum and the sum apart.
    const int64_t statistics = kFloatBytes * spec_.heads * (pass.device == at::kCPU ? 2 : 1);
    Footprint own{.kept = pass.bytes(qkv_and_out + output_.spare(pass)) + statistics,
                  .temporary = pass.bytes(qkv_and_out)};
    // cuDNN's backward sums each query head's three gradients in fp32, for a bucket of up to twice the
    // tokens.
    if (pass.device != at::kCPU) own.temporary = std::max(own.temporary, 2 * 3 * kFloatBytes * query_width_);
    if (from_encoder_) own += from_encoder_->footprint(pass, /*has_spare=*/false);
    return own + inputs_.footprint(pass) + queries_.footprint(pass) + keys_.footprint(pass) +
           output_.footprint(pass);
  }

  bool keeps_input(const StagePass& pass) const override { return inputs_.needs_input(pass); }

 private:
  // Of Q, K and V, those from `first` up to `last`.
  Linear inputs_of(Builder& builder, size_t first, size_t last) const {
    const std::vector<int64_t> widths = {query_width_, key_width_, key_width_};
    const int64_t hidden = builder.spec.hidden;
    if (spec_.inputs.size() == 1)
      return Linear::projections(builder, spec_.inputs, hidden, {query_width_ + 2 * key_width_},
                                 spec_.input_bias);
    return Linear::projections(builder, {spec_.inputs.begin() + first, spec_.inputs.begin() + last}, hidden,
                               {widths.begin() + first, widths.begin() + last}, spec_.input_bias);
  }

  // Q is the first columns of `q_rows`, and K and V are the last columns of `kv_rows`. In self-attention
  // those are one tensor.
  kernels::Qkv split(const at::Tensor& q_rows, const at::Tensor& kv_rows) const {
    const at::Tensor kv = kv_rows.view({kv_rows.size(0), -1, spec_.head_dim});
    return {q_rows.view({q_rows.size(0), -1, spec_.head_dim}).narrow(1, 0, spec_.heads),
            kv.narrow(1, -2 * spec_.kv_heads, spec_.kv_heads), kv.narrow(1, -spec_.kv_heads, spec_.kv_heads)};
  }

  static StagePass over_encoder(const StagePass& pass) { return pass.with_rows(pass.batch->encoder.rows); }

  kernels::AttentionSpec attention(const StagePass& pass, const at::Tensor& bias) const {
    return {.queries = &pass.tokens->segments,
            .keys = spec_.cross ? &pass.batch->encoder.segments : &pass.tokens->segments,
            .scale = spec_.scale,
            .causal = spec_.causal,
            .window = spec_.window,
            .softcap = spec_.softcap,
            .bias = bias,
            .operand_dtype = kernels::operand_dtype(pass.compute),
            .spare = output_.spare(pass)};
  }

  AttentionLayerSpec spec_;
  std::string name_;
  int64_t query_width_;
  int64_t key_width_;
  Linear inputs_;
  std::optional<Linear> from_encoder_;  // K and V of cross-attention
  HeadTransform queries_;
  HeadTransform keys_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const AttentionLayerSpec& spec) {
  return std::make_unique<Attention>(builder, spec);
}

}  // namespace upcast
