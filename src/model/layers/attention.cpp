#include "src/model/layers/attention.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/ranges.h>

#include <array>

#include "kernels/spare.h"
#include "src/model/layers/gate.h"
#include "src/model/layers/head_transform.h"
#include "src/model/layers/kept_keys.h"
#include "src/model/layers/linear.h"

namespace upcast {
namespace {

class Attention : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor encoder_output;
    at::Tensor raw_q;  // before a fused norm
    at::Tensor raw_k;
    kernels::Qkv qkv;  // as the attention kernel took them
    kernels::AttentionResult result;
    at::Tensor gate;
    at::Tensor gated;
    at::Tensor bias;
    bool bias_trains = false;
  };

  // Views of the projections' results, or of their gradients, by head. Those that no module yields are
  // undefined.
  struct Columns {
    at::Tensor q;
    at::Tensor gate;
    at::Tensor k;
    at::Tensor v;
  };

 public:
  Attention(Builder& builder, const AttentionLayerSpec& spec)
      : spec_(spec),
        name_(parent_name(spec.output)),
        query_width_(spec.heads * spec.head_dim),
        key_width_(spec.kv_heads * spec.head_dim),
        query_columns_(spec.output_gate ? 2 * query_width_ : query_width_),
        key_columns_(!spec.takes_keys.empty() ? 0 : (spec.inputs.size() == 2 ? 1 : 2) * key_width_),
        inputs_(inputs_of(builder, 0, spec.cross ? 1 : spec.inputs.size())),
        from_encoder_(spec.cross ? std::optional(inputs_of(builder, 1, 3)) : std::nullopt),
        queries_(builder, spec.heads, spec.head_dim, spec.query_norm, spec.norms_span_heads,
                 spec.query_rope ? spec.query_rope : spec.rope),
        keys_(builder, spec.kv_heads, spec.head_dim, spec.key_norm, spec.norms_span_heads, spec.rope),
        values_(builder, spec.kv_heads, spec.head_dim, spec.value_norm, spec.norms_span_heads, std::nullopt),
        output_(Linear::projections(builder, {spec.output}, query_width_, {builder.spec.hidden},
                                    spec.output_bias)),
        sinks_(spec.sinks.empty() ? ModuleWeight() : builder.parameter(spec.sinks, {spec.heads})),
        kept_(builder, spec, spec.output) {
    TORCH_CHECK(spec.inputs.size() != 2 || spec.key_norm, "without a norm, RoPE would turn V along with K");
    note_attention(builder, spec);
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& shared) const override {
    Record record;
    record.x = inputs_.kept(pass, x);
    const bool reads_encoder = spec_.cross && !kept_.has_encoder_keys(pass);
    if (reads_encoder) record.encoder_output = shared.get(kEncoderOutput);
    if (spec_.position_bias) record.bias = shared.get(kPositionBias);
    record.bias_trains = spec_.position_bias && shared.needs_gradient(kPositionBias);
    const at::Tensor q_rows = inputs_.forward(pass, x);
    at::Tensor kv_rows = spec_.cross ? at::Tensor() : q_rows;
    if (reads_encoder) kv_rows = from_encoder_->forward(over_encoder(pass), record.encoder_output);
    Columns raw = split(q_rows, kv_rows);
    if (spec_.output_gate) raw.q = at::empty(raw.q.sizes(), raw.q.options()).copy_(raw.q);
    record.qkv = transform(pass, raw, shared);
    record.raw_q = queries_.kept(pass, raw.q);
    record.raw_k = keys_.kept(pass, raw.k);
    record.gate = raw.gate;

    pass.probe_weight(spec_.sinks, sinks_);
    record.result = kept_.forward(pass, record.qkv, attention(pass, record.bias));
    pass.probe_forward(name_, "attention", record.result.out);
    at::Tensor mixed = record.result.out.flatten(1);
    if (spec_.output_gate) {
      mixed = apply_gate(pass, {raw.gate, record.result.out}, kGate, output_.spare(pass));
      record.gated = output_.kept(pass, mixed);
    }
    at::Tensor y = output_.forward(pass, mixed);
    pass.save(std::move(record));
    return y;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy, SharedTensors& gradients) const override {
    const auto saved = pass.restore<Record>();
    const at::Tensor& out = saved.result.out;
    const at::Tensor d_mixed =
        output_.backward(pass, spec_.output_gate ? saved.gated : out.flatten(1), dy).view(out.sizes());
    const at::Tensor d_out = spec_.output_gate ? at::empty_like(out) : d_mixed;
    // The gradients are packed into the rows that the projections' backward takes.
    const auto buffer = [&](const at::Tensor& like, int64_t width, const Linear& linear) {
      return kernels::empty_rows(like.size(0), width, linear.spare(pass), like.options());
    };
    const at::Tensor d_q_rows = buffer(out, query_columns_ + (spec_.cross ? 0 : key_columns_), inputs_);
    const at::Tensor d_kv_rows = spec_.cross ? buffer(saved.qkv.k, key_columns_, *from_encoder_) : d_q_rows;
    const Columns packed = split(d_q_rows, d_kv_rows);
    if (spec_.output_gate)
      pass.kernels->gate_backward({packed.gate, d_out}, d_mixed, {saved.gate, out}, kGate);

    at::Tensor d_bias;
    if (saved.bias_trains) {
      at::Tensor& sum = gradients.gradient(kPositionBias);
      d_bias = sum = sum.defined() ? sum : at::zeros_like(saved.bias);
    }
    const kernels::Qkv found = attend_backward(pass, d_bias, d_out, saved.qkv, saved.result,
                                               attention(pass, saved.bias), key_source());
    transform_backward(pass, packed, found, saved, gradients);
    pass.probe_backward(name_, "attention", d_q_rows);

    if (spec_.cross) {
      gradients.add_gradient(kEncoderOutput,
                             from_encoder_->backward(over_encoder(pass), saved.encoder_output, d_kv_rows));
    }
    return inputs_.backward(pass, saved.x, d_q_rows);
  }

  Footprint footprint(const StagePass& pass) const override {
    const bool keeps_queries = queries_.keeps_input(pass);
    const bool keeps_rows = keeps_queries || spec_.output_gate ||
                            (key_columns_ > 0 && (keys_.keeps_input(pass) || values_.keeps_input(pass)));
    Footprint own{.kept = pass.bytes((keeps_rows ? query_columns_ + key_columns_ : 0) + query_width_),
                  .temporary = pass.bytes(query_columns_ + query_width_ + 2 * key_width_),
                  .shared = spec_.gives_keys.empty() ? 0 : 2 * key_width_ * (pass.bytes(1) + kFloatBytes)};
    // With a gate, the queries are a copy, and the output projection has rows of its own.
    own.kept += pass.bytes(!spec_.output_gate ? output_.spare(pass) : keeps_queries ? query_width_ : 0);
    own += spec_.output_gate ? output_.footprint_with_input(pass, query_width_) : output_.footprint(pass);
    if (from_encoder_) own += from_encoder_->footprint(pass, /*has_spare=*/false);
    return own + attention_kernel_footprint(pass, spec_) + inputs_.footprint(pass) +
           queries_.footprint(pass) + keys_.footprint(pass) + values_.footprint(pass);
  }

  bool keeps_input(const StagePass& pass) const override { return inputs_.needs_input(pass); }

 private:
  static constexpr kernels::Activation kGate = kernels::Activation::sigmoid;
  static constexpr const char* kValues = ", values";  // after the keys' name in SharedTensors

  // Of Q, K and V, those from `first` up to `last`.
  Linear inputs_of(Builder& builder, size_t first, size_t last) const {
    const std::vector<int64_t> widths = {query_columns_ + (spec_.inputs.size() == 1 ? key_columns_ : 0),
                                         key_width_, key_width_};
    return Linear::projections(builder, {spec_.inputs.begin() + first, spec_.inputs.begin() + last},
                               builder.spec.hidden, {widths.begin() + first, widths.begin() + last},
                               spec_.input_bias);
  }

  // Q is the first columns of `q_rows`, and K and V are the last columns of `kv_rows`. In self-attention
  // those are one tensor. `kv_rows` is undefined where a cache has the encoder's keys.
  Columns split(const at::Tensor& q_rows, const at::Tensor& kv_rows) const {
    Columns columns{.q = q_rows.narrow(1, 0, query_columns_).unflatten(1, {spec_.heads, -1})};
    if (spec_.output_gate) {
      columns.gate = columns.q.slice(2, spec_.head_dim);
      columns.q = columns.q.slice(2, 0, spec_.head_dim);
    }
    if (!kv_rows.defined()) return columns;
    const auto heads_at = [&](int64_t column) {
      return kv_rows.narrow(1, column, key_width_).unflatten(1, {spec_.kv_heads, -1});
    };
    if (key_columns_ > 0) columns.k = heads_at(-key_columns_);
    if (key_columns_ > key_width_) columns.v = heads_at(-key_width_);
    return columns;
  }

  kernels::Qkv transform(const StagePass& pass, const Columns& raw, SharedTensors& shared) const {
    std::vector rotated{queries_.start_forward(pass, raw.q)};
    if (raw.k.defined()) rotated.push_back(keys_.start_forward(pass, raw.k));
    if (spec_.rope) pass.kernels->rotate_heads(rotated, kernels::Direction::forward);
    if (kept_.has_encoder_keys(pass)) return {rotated[0].out};
    if (!raw.k.defined())
      return {rotated[0].out, shared.get(spec_.takes_keys), shared.get(spec_.takes_keys + kValues)};

    const at::Tensor v = values_.start_forward(pass, raw.v.defined() ? raw.v : raw.k).out;
    if (!spec_.gives_keys.empty()) {
      shared.put(spec_.gives_keys, rotated[1].out);
      shared.put(spec_.gives_keys + kValues, v);
    }
    return {rotated[0].out, rotated[1].out, v};
  }

  // One kernel undoes RoPE, and moves the gradients from `found` to `packed`. Those that cannot lie there as
  // that kernel needs them stay where they are until the end.
  void transform_backward(const StagePass& pass, const Columns& packed, const kernels::Qkv& found,
                          const Record& saved, SharedTensors& gradients) const {
    const at::Tensor d_q = spec_.output_gate ? found.q : packed.q;
    const at::Tensor d_v = packed.v.defined() ? packed.v : found.v;
    std::vector<kernels::HeadRotation> heads{{d_q, found.q, saved.raw_q, queries_.rotation(pass)}};
    if (packed.k.defined()) heads.push_back({packed.k, found.k, saved.raw_k, keys_.rotation(pass)});
    if (packed.v.defined()) heads.push_back({packed.v, found.v});
    if (!spec_.gives_keys.empty()) {
      found.k.add_(gradients.take_gradient(spec_.gives_keys));
      found.v.add_(gradients.take_gradient(spec_.gives_keys + kValues));
    }
    pass.kernels->rotate_heads(heads, kernels::Direction::backward);

    if (packed.k.defined()) {
      values_.finish_backward(pass, d_v);
      keys_.finish_backward(pass, packed.k);
      if (!packed.v.defined()) packed.k.add_(d_v);
    } else {
      gradients.add_gradient(spec_.takes_keys, found.k);
      gradients.add_gradient(spec_.takes_keys + kValues, found.v);
    }
    queries_.finish_backward(pass, d_q);
    if (spec_.output_gate) packed.q.copy_(d_q);
  }

  static StagePass over_encoder(const StagePass& pass) { return pass.with_rows(pass.batch->encoder.rows); }

  KeySource key_source() const { return spec_.cross ? KeySource::encoder : KeySource::own_stack; }

  kernels::AttentionSpec attention(const StagePass& pass, const at::Tensor& bias) const {
    const Parameter* trained_sinks = pass.trained(sinks_);
    return {.scale = spec_.scale,
            .causal = spec_.causal,
            .window = spec_.window,
            .softcap = spec_.softcap,
            .bias = bias,
            .sinks = sinks_ ? pass.vector(sinks_).to(at::kFloat) : at::Tensor(),
            .d_sinks = trained_sinks ? trained_sinks->gradient : at::Tensor(),
            .operand_dtype = kernels::operand_dtype(pass.compute),
            .spare = spec_.output_gate ? 0 : output_.spare(pass)};
  }

  AttentionLayerSpec spec_;
  std::string name_;
  int64_t query_width_;
  int64_t key_width_;
  int64_t query_columns_;  // of the projections' results, with the gates
  int64_t key_columns_;    // with the values
  Linear inputs_;
  std::optional<Linear> from_encoder_;  // K and V of cross-attention
  HeadTransform queries_;
  HeadTransform keys_;
  HeadTransform values_;
  Linear output_;
  ModuleWeight sinks_;
  KeptKeys kept_;
};

}  // namespace

void note_attention(Builder& builder, const AttentionLayerSpec& spec) {
  LayerFacts& facts = builder.facts;
  facts.mixer_kinds.attention.insert({.heads = spec.heads,
                                      .kv_heads = spec.kv_heads,
                                      .head_dim = spec.head_dim,
                                      .causal = spec.causal,
                                      .cross = spec.cross,
                                      .window = spec.window > 0,
                                      .softcap = spec.softcap > 0,
                                      .bias = spec.position_bias,
                                      .sinks = !spec.sinks.empty()});
  facts.attention.push_back({spec.heads * spec.head_dim, spec.window});
  facts.describe_distinct("sizes", fmt::format("{} {} {} {} {}", builder.spec.vocabulary, builder.spec.hidden,
                                               spec.heads, spec.kv_heads, spec.head_dim));
  facts.describe("attention", fmt::format("{:.3e} {} {:.3e}", spec.scale, spec.window, spec.softcap));
  if (!spec.takes_keys.empty()) facts.describe("attention", spec.takes_keys);
  for (const std::optional<size_t>& index : {spec.rope, spec.query_rope}) {
    if (!index) continue;
    const RopeSpec& rope = builder.spec.ropes.at(*index);
    facts.describe("rope", fmt::format("{:.3e} {:.3e}", rope.magnitude, fmt::join(rope.frequencies, " ")));
    if (rope.trained_length == 0) continue;
    facts.describe("rope", fmt::format("{} {:.3e} {:.3e}", rope.trained_length, rope.growth,
                                       fmt::join(rope.long_frequencies, " ")));
  }
}

Footprint attention_kernel_footprint(const StagePass& pass, const AttentionLayerSpec& spec) {
  // A GPU kernel keeps each head's log-sum-exp, and the CPU's keeps the maximum and the sum apart.
  if (pass.device == at::kCPU) return {.kept = 2 * kFloatBytes * spec.heads};
  // cuDNN's backward sums each query head's three gradients in fp32, for a bucket of up to twice the tokens.
  return {.kept = kFloatBytes * spec.heads, .temporary = 2 * 3 * kFloatBytes * spec.heads * spec.head_dim};
}

std::unique_ptr<Branch> make_branch(Builder& builder, const AttentionLayerSpec& spec) {
  return std::make_unique<Attention>(builder, spec);
}

}  // namespace upcast
