#include "src/model/head.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

namespace upcast {
namespace {

using kernels::Direction;

// All of these are [tokens, 1].
struct Softmax {
  at::Tensor total;  // the denominator, relative to the largest logit
  at::Tensor loss;
};

Softmax finish_softmax(const at::Tensor& largest, const at::Tensor& others, const at::Tensor& target_logit) {
  const at::Tensor below = largest - target_logit;
  const at::Tensor total = others + below.neg().exp();
  return {total, total.log() + below};
}

// A trained row that starts as a copy of a frozen one has the same logit but for rounding, and that varies
// with the micro-batch's shape. So a trained row ranks first only once it is ahead by more than that.
at::Tensor top_tokens(const at::Tensor& logits, const std::optional<TokenRows>& rows) {
  if (!rows) return logits.argmax(1);
  constexpr double kRounding = 1e-5;
  const at::Tensor& ids = rows->device_ids();
  const at::Tensor trained = logits.index_select(1, ids);
  at::Tensor top = logits.index_copy_(1, ids, trained - kRounding * (trained.abs() + 1)).argmax(1);
  logits.index_copy_(1, ids, trained);
  return top;
}

}  // namespace

int64_t Head::chunk_tokens(at::DeviceType device) const {
  constexpr int64_t kFewest = 256;  // below that, a product waits for its weights
  const int64_t logits = int64_t{1} << (device == at::kCPU ? 23 : 27);
  return std::max(kFewest, logits / slice_rows());
}

at::Tensor Head::softcap_slope(const at::Tensor& capped) const {
  return softcap_ == 0 ? at::ones_like(capped) : 1 - (capped / softcap_).square();
}

void Head::score(const StagePass& pass, size_t slice, std::optional<float> gradient_scale,
                 HeadState& state) const {
  StagePass head_pass = pass.without_fp8().with_rows(pass.batch->supervised_rows);
  head_pass.pads_rows = true;
  if (trained_) {
    score_trained(head_pass, gradient_scale, state);
  } else {
    score_frozen(head_pass, slice, gradient_scale, state);
  }
}

// The gradient of the input is the mean of the table's rows under the softmax, less the target's row. That
// mean is built slice by slice.
void Head::score_frozen(const StagePass& pass, size_t slice, std::optional<float> scale,
                        HeadState& state) const {
  const int64_t tokens = state.input.size(0);
  const at::TensorOptions fp32 = state.input.options().dtype(at::kFloat);
  const bool last = slice + 1 == slices();
  if (slice == 0 && !last) {
    const auto rows = [&] { return scale ? at::empty(state.input.sizes(), fp32) : at::Tensor(); };
    state.sums = {at::empty({tokens, 3}, fp32), rows(), rows()};
  }
  if (slice == 0 && !scale) {
    state.top_logit = at::empty({tokens}, fp32).fill_(-std::numeric_limits<float>::infinity());
    state.top_is_target = at::zeros({tokens}, fp32.dtype(at::kBool));
  }
  const at::Tensor losses = last ? at::empty({tokens, 1}, fp32) : at::Tensor();
  const at::Tensor gradient = last && scale ? at::empty_like(state.input) : at::Tensor();

  const TableSlice& part = table_->slices[slice];
  pass.probe_weight(table_->module, {part.id});
  const kernels::Matrix weight = pass.weights->matrix(part.id);
  const kernels::Linear layer{.parts = {&weight, 1}, .compute = pass.compute, .pads_rows = pass.pads_rows};
  const at::Tensor targets = pass.batch->targets - part.first_row;
  const int64_t step = chunk_tokens(fp32.device().type());
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    const auto chunk = [&](const at::Tensor& all) {
      return all.defined() ? all.narrow(0, first, count) : all;
    };
    const at::Tensor logits = pass.kernels->linear_forward(*pass.context, chunk(state.input), layer).out;
    if (pass.probe)
      pass.with_rows(pass.rows.narrow(first, count)).probe_forward(table_->module, "product", logits);
    if (!scale) {
      const auto [top, column] = logits.max(1);
      const at::Tensor higher = top > chunk(state.top_logit);
      chunk(state.top_is_target).copy_((column == chunk(targets)).where(higher, chunk(state.top_is_target)));
      chunk(state.top_logit).copy_(chunk(state.top_logit).maximum(top));
    }
    const at::Tensor stats = pass.kernels->softmax_chunk(logits, chunk(targets), softcap_);
    pass.kernels->fold_head_slice(
        {chunk(state.sums.stats), chunk(state.sums.other_rows), chunk(state.sums.target_row)},
        {.table = weight,
         .targets = chunk(targets),
         .stats = stats,
         .other_rows = scale ? pass.frozen(logits, weight, Direction::backward) : at::Tensor(),
         .softcap = softcap_,
         .first = slice == 0,
         .losses = chunk(losses),
         .gradient = chunk(gradient),
         .scale = scale.value_or(1)});
  }
  if (!last) return;
  pass.probe_forward(table_->module, "cross-entropy", losses);
  state = {.loss = losses.sum(at::kDouble),
           .gradient = gradient,
           .correct = scale ? at::Tensor() : state.top_is_target};
}

void Head::score_trained(const StagePass& pass, std::optional<float> scale, HeadState& state) const {
  const int64_t tokens = state.input.size(0);
  const at::Tensor loss = at::zeros({}, state.input.options().dtype(at::kDouble));
  const at::Tensor gradient = scale ? at::empty_like(state.input) : at::Tensor();
  const at::Tensor correct =
      scale ? at::Tensor() : at::empty({tokens}, state.input.options().dtype(at::kBool));

  // Trainable rows act as a change to the frozen ones, so the table is not copied.
  const std::optional<TokenRows>& rows = table_->rows;
  const at::Tensor row_change =
      rows ? (rows->values().fp32() - table_->look_up_slice(pass, 0, rows->device_ids(), {})).to(pass.dtype())
           : at::Tensor();

  const int64_t step = chunk_tokens(state.input.device().type());
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    Tape tape;
    StagePass chunk = pass.with_rows(pass.rows.narrow(first, count));
    chunk.tape = scale ? &tape : nullptr;
    const at::Tensor x = state.input.narrow(0, first, count);
    const at::Tensor targets = pass.batch->targets.narrow(0, first, count);

    const at::Tensor logits = trained_->forward(chunk, x);
    if (rows) logits.index_add_(1, rows->device_ids(), chunk.product(x, row_change.t()));
    if (!scale) correct.narrow(0, first, count).copy_(top_tokens(logits, rows) == targets);
    const auto stats = pass.kernels->softmax_chunk(logits, targets, softcap_).split(1, 1);
    const Softmax softmax = finish_softmax(stats[0], stats[1], stats[2]);
    chunk.probe_forward(table_->module, "cross-entropy", softmax.loss);
    loss.add_(softmax.loss.sum(at::kDouble));
    if (!scale) continue;

    const at::Tensor factor = *scale / softmax.total;
    const at::Tensor& d_logits = logits.mul_(factor).scatter_(
        1, targets.unsqueeze(1), (stats[1] * softcap_slope(stats[2]) * factor).neg_().to(pass.dtype()));
    const at::Tensor dx = trained_->backward(chunk, x, d_logits);
    if (rows) {
      const at::Tensor d_chosen = d_logits.index_select(1, rows->device_ids());
      chunk.add_product(rows->values().gradient, d_chosen.t(), x);
      chunk.add_product(dx, d_chosen, row_change);
    }
    gradient.narrow(0, first, count).copy_(dx);
  }
  state = {.loss = loss, .gradient = gradient, .correct = correct};
}

}  // namespace upcast
