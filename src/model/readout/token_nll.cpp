#include "src/model/readout/token_nll.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

namespace upcast {
namespace {

using Gradient = ReadoutRequest::Gradient;

struct Head {
  const Table& table;
  const Linear* trained;  // null if nothing of it trains
  float softcap;

  int64_t slice_rows() const { return table.saved ? table.source.row_count : table.slices[0].rows; }

  // How many rows' logits exist at once.
  int64_t chunk_rows(at::DeviceType device) const {
    // Each chunk reads the weights again. A trained head's one slice is the whole vocabulary.
    const int64_t fewest = trained ? 256 : 512;
    const int64_t logits = int64_t{1} << (device == at::kCPU ? 23 : 27);
    return std::max(fewest, logits / slice_rows());
  }
};

StagePass head_pass(const StagePass& pass) {
  StagePass own = pass.without_fp8().with_rows(pass.batch->supervised_rows);
  own.pads_rows = true;
  return own;
}

// A frozen head needs no backward visit. A value's gradient with respect to the input is the mean of the
// table's rows under the softmax, less the target's row, and forward builds that mean slice by slice with an
// online softmax. Weights only scale its rows afterwards.
class FrozenReading : public Reading {
 public:
  FrozenReading(const Head& head, at::Tensor input, const ReadoutRequest& request)
      : head_(head), input_(std::move(input)), request_(request) {
    const int64_t rows = input_.size(0);
    if (head.table.slices.size() > 1) {
      const auto sum_of_rows = [&] { return trains() ? at::empty(input_.sizes(), fp32()) : at::Tensor(); };
      sums_ = {at::empty({rows, 3}, fp32()), sum_of_rows(), sum_of_rows()};
    }
    if (trains()) return;
    top_logit_ = at::empty({rows}, fp32()).fill_(-std::numeric_limits<float>::infinity());
    result_.predicted = at::zeros({rows}, fp32().dtype(at::kBool));
  }

  void forward(const StagePass& outer, size_t slice) override {
    const StagePass pass = head_pass(outer);
    const Table& table = head_.table;
    const int64_t rows = input_.size(0);
    const bool last = slice + 1 == table.slices.size();
    if (last) result_.values = at::empty({rows, 1}, fp32());
    if (last && trains()) gradient_ = at::empty_like(input_);

    const TableSlice& part = table.slices[slice];
    pass.probe_weight(table.module, {part.id});
    const kernels::Matrix weight = pass.weights->matrix(part.id);
    const kernels::Linear layer{.parts = {&weight, 1}, .compute = pass.compute, .pads_rows = pass.pads_rows};
    const at::Tensor targets = pass.batch->targets - part.first_row;
    const int64_t step = head_.chunk_rows(pass.device);
    for (int64_t first = 0; first < rows; first += step) {
      const int64_t count = std::min(step, rows - first);
      const auto chunk = [&](const at::Tensor& all) {
        return all.defined() ? all.narrow(0, first, count) : all;
      };
      const at::Tensor logits = pass.kernels->linear_forward(*pass.context, chunk(input_), layer).out;
      if (pass.probe)
        pass.with_rows(pass.rows.narrow(first, count)).probe_forward(table.module, "product", logits);
      if (!trains()) {
        const auto [top, column] = logits.max(1);
        const at::Tensor higher = top > chunk(top_logit_);
        chunk(result_.predicted).copy_((column == chunk(targets)).where(higher, chunk(result_.predicted)));
        chunk(top_logit_).copy_(chunk(top_logit_).maximum(top));
      }
      const at::Tensor stats = pass.kernels->softmax_chunk(logits, chunk(targets), head_.softcap);
      pass.kernels->fold_head_slice(
          {chunk(sums_.stats), chunk(sums_.other_rows), chunk(sums_.target_row)},
          {.table = weight,
           .targets = chunk(targets),
           .stats = stats,
           .other_rows = trains() ? pass.frozen(logits, weight, kernels::Direction::backward) : at::Tensor(),
           .softcap = head_.softcap,
           .first = slice == 0,
           .losses = chunk(result_.values),
           .gradient = chunk(gradient_),
           .scale = request_.scale});
    }
    if (last) pass.probe_forward(table.module, "cross-entropy", result_.values);
  }

  ReadoutValues values() const override { return result_; }

  at::Tensor backward(const StagePass& /*pass*/, const at::Tensor& weights) override {
    return weights.defined() ? gradient_.mul_(weights) : gradient_;
  }

 private:
  bool trains() const { return request_.gradient != Gradient::none; }
  at::TensorOptions fp32() const { return input_.options().dtype(at::kFloat); }

  const Head& head_;
  at::Tensor input_;
  ReadoutRequest request_;
  kernels::HeadSums sums_;
  at::Tensor top_logit_;  // each row's largest so far
  ReadoutValues result_;
  at::Tensor gradient_;
};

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

// A head that trains has one slice. Its parameters' gradients need each chunk's logits and weights together,
// so weights that come only after forward cost a second pass over the chunks.
class TrainedReading : public Reading {
 public:
  TrainedReading(const Head& head, at::Tensor input, const ReadoutRequest& request)
      : head_(head), input_(std::move(input)), request_(request) {
    if (request.gradient == Gradient::none)
      result_.predicted = at::empty({input_.size(0)}, input_.options().dtype(at::kBool));
  }

  void forward(const StagePass& pass, size_t /*visit*/) override {
    if (request_.gradient == Gradient::of_sum) gradient_ = at::empty_like(input_);
    result_.values = run_chunks(head_pass(pass), {});
  }

  ReadoutValues values() const override { return result_; }

  at::Tensor backward(const StagePass& pass, const at::Tensor& weights) override {
    if (!weights.defined()) return gradient_;
    gradient_ = at::empty_like(input_);
    run_chunks(head_pass(pass), weights);
    return gradient_;
  }

 private:
  // Returns the values, and fills in the gradient if it has been allocated.
  at::Tensor run_chunks(const StagePass& pass, const at::Tensor& weights) const {
    // Trainable rows act as a change to the frozen ones, so the table is not copied.
    const std::optional<TokenRows>& rows = head_.table.rows;
    const at::Tensor row_change =
        rows ? (rows->values().fp32() - head_.table.look_up_slice(pass, 0, rows->device_ids(), {}))
                   .to(pass.dtype())
             : at::Tensor();

    std::vector<at::Tensor> values;
    const int64_t step = head_.chunk_rows(pass.device);
    for (int64_t first = 0; first < input_.size(0); first += step) {
      const int64_t count = std::min(step, input_.size(0) - first);
      const auto part = [&](const at::Tensor& all) { return all.narrow(0, first, count); };
      Tape tape;
      StagePass chunk = pass.with_rows(pass.rows.narrow(first, count));
      chunk.tape = gradient_.defined() ? &tape : nullptr;
      const at::Tensor x = part(input_);
      const at::Tensor targets = part(pass.batch->targets);

      const at::Tensor logits = head_.trained->forward(chunk, x);
      if (rows) logits.index_add_(1, rows->device_ids(), chunk.product(x, row_change.t()));
      if (result_.predicted.defined()) part(result_.predicted).copy_(top_tokens(logits, rows) == targets);
      const auto stats = pass.kernels->softmax_chunk(logits, targets, head_.softcap).split(1, 1);
      const auto& [largest, others, target_logit] = std::tie(stats[0], stats[1], stats[2]);
      const at::Tensor below = largest - target_logit;
      const at::Tensor total = others + below.neg().exp();  // the softmax's denominator, over exp(largest)
      chunk.probe_forward(head_.table.module, "cross-entropy", values.emplace_back(total.log() + below));
      if (!gradient_.defined()) continue;

      at::Tensor factor = request_.scale / total;
      if (weights.defined()) factor = factor * part(weights);
      const at::Tensor& d_logits = logits.mul_(factor).scatter_(
          1, targets.unsqueeze(1), (others * softcap_slope(target_logit) * factor).neg_().to(pass.dtype()));
      const at::Tensor dx = head_.trained->backward(chunk, x, d_logits);
      if (rows) {
        const at::Tensor d_chosen = d_logits.index_select(1, rows->device_ids());
        chunk.add_product(rows->values().gradient, d_chosen.t(), x);
        chunk.add_product(dx, d_chosen, row_change);
      }
      part(gradient_).copy_(dx);
    }
    if (values.empty()) return at::empty({0, 1}, input_.options().dtype(at::kFloat));
    return values.size() == 1 ? values.front() : at::cat(values);
  }

  at::Tensor softcap_slope(const at::Tensor& capped) const {
    return head_.softcap == 0 ? at::ones_like(capped) : 1 - (capped / head_.softcap).square();
  }

  const Head& head_;
  at::Tensor input_;
  ReadoutRequest request_;
  ReadoutValues result_;
  at::Tensor gradient_;
};

class TokenNll : public Readout {
 public:
  explicit TokenNll(const Head& head) : head_(head) {}

  std::vector<int> units() const override {
    if (head_.table.saved) return {-1};
    std::vector<int> units;
    units.reserve(head_.table.slices.size());
    for (const TableSlice& slice : head_.table.slices) units.push_back(slice.id.unit);
    return units;
  }

  std::unique_ptr<Reading> start(const at::Tensor& input, const ReadoutRequest& request) const override {
    if (head_.trained) return std::make_unique<TrainedReading>(head_, input, request);
    return std::make_unique<FrozenReading>(head_, input, request);
  }

  int64_t scratch_bytes(const StagePass& pass, int64_t rows) const override {
    const int64_t logits = std::min(rows, head_.chunk_rows(pass.device)) * head_.slice_rows();
    return pass.bytes(logits) + (head_.trained ? head_.trained->footprint(pass).scratch : 0);
  }

 private:
  Head head_;
};

}  // namespace

std::unique_ptr<Readout> make_token_nll(const TokenTables& tables, float softcap) {
  return std::make_unique<TokenNll>(Head{tables.head(), tables.trained_head(), softcap});
}

}  // namespace upcast
