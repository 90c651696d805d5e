// A LoRA linear from frozen_product and dense_product. Experts are a loop on the host, which waits for the
// device to read their group offsets.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "kernels/kernels.h"

namespace upcast::kernels {
namespace {

int64_t total_rank(const Linear& linear) {
  int64_t rank = 0;
  for (const LowRank& lora : linear.loras) rank += lora.rank();
  return rank;
}

// Whether the rows of `second` follow those of `first` in one buffer.
bool adjoins(const at::Tensor& first, const at::Tensor& second) {
  return first.is_contiguous() && second.is_contiguous() && second.is_alias_of(first) &&
         second.storage_offset() == first.storage_offset() + first.numel();
}

// Consecutive LoRAs whose `a` matrices are adjacent in memory. One GEMM serves them all, and reads `x` once.
struct Run {
  at::Tensor a;
  at::Tensor d_a;
  int64_t first = 0;  // its first column in `thin`
  uint64_t dropout_key = 0;

  at::Tensor of(const at::Tensor& thin) const { return thin.narrow(1, first, a.size(0)); }
};

std::vector<Run> runs_of(const Linear& linear) {
  std::vector<Run> runs;
  int64_t first = 0;
  for (const LowRank& lora : linear.loras) {
    if (!runs.empty() && linear.dropout == 0 && adjoins(runs.back().a, lora.a) &&
        (!lora.d_a.defined() || adjoins(runs.back().d_a, lora.d_a))) {
      for (at::Tensor* stack : {&runs.back().a, &runs.back().d_a}) {
        const int64_t in = lora.a.size(1);
        if (stack->defined()) *stack = stack->as_strided({stack->size(0) + lora.rank(), in}, {in, 1});
      }
    } else {
      runs.push_back({lora.a, lora.d_a, first, lora.dropout_key});
    }
    first += lora.rank();
  }
  return runs;
}

struct Dense {
  const Kernels& kernels;
  Context& context;
  const Linear& linear;

  at::Tensor dropped(const at::Tensor& x, const Run& run) const {
    return linear.dropout == 0 ? x : kernels.dropout(x, linear.token_keys, run.dropout_key, linear.dropout);
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& thin) const {
    for (const Run& run : runs_of(linear))
      kernels.dense_product(run.of(thin), dropped(x, run), run.a.t(), 1, false);
    std::vector<ExtraDepth> extras;
    int64_t first = 0;
    for (const LowRank& lora : linear.loras) {
      extras.push_back({thin.narrow(1, first, lora.rank()), (lora.b * lora.scale).t(), lora.column});
      first += lora.rank();
    }
    at::Tensor out =
        kernels.frozen_product(context, x, linear.parts, Direction::forward, linear.compute, extras);
    return linear.bias.defined() ? out.add_(linear.bias) : out;
  }

  at::Tensor backward(const at::Tensor& d_out, const at::Tensor& x, const at::Tensor& thin) const {
    const at::Tensor d_thin = at::empty({d_out.size(0), total_rank(linear)}, d_out.options());
    int64_t first = 0;
    for (const LowRank& lora : linear.loras) {
      const at::Tensor d_own = d_out.narrow(1, lora.column, lora.b.size(0));
      kernels.dense_product(d_thin.narrow(1, first, lora.rank()), d_own, lora.b * lora.scale, 1, false);
      kernels.add_product(lora.d_b, d_own.t(), thin.narrow(1, first, lora.rank()), lora.scale);
      first += lora.rank();
    }
    if (linear.d_weights.defined()) kernels.add_product(linear.d_weights, d_out.t(), x);

    const std::vector<Run> runs = runs_of(linear);
    std::vector<ExtraDepth> extras;
    for (const Run& run : runs) {
      kernels.add_product(run.d_a, run.of(d_thin).t(), dropped(x, run));
      if (linear.dropout == 0) extras.push_back({run.of(d_thin), run.a});
    }
    at::Tensor d_x =
        kernels.frozen_product(context, d_out, linear.parts, Direction::backward, linear.compute, extras);
    if (linear.dropout == 0) return d_x;
    const at::Tensor share = at::empty(d_x.sizes(), d_x.options());
    for (const Run& run : runs) {
      kernels.dense_product(share, run.of(d_thin), run.a, 1, false);
      d_x.add_(dropped(share, run));
    }
    return d_x;
  }
};

// Calls visit(linear, rows) for each expert that has tokens. `linear` is that expert alone, and rows(tensor)
// slices out its tokens.
template <typename Visit>
void for_experts(const Linear& linear, const Visit& visit) {
  const at::Tensor ends = linear.ends.cpu();
  int64_t begin = 0;
  for (int64_t expert = 0; expert < ends.numel(); ++expert) {
    const int64_t end = ends.const_data_ptr<int32_t>()[expert];
    if (end == begin) continue;
    const auto own = [&](const at::Tensor& all) { return all.defined() ? all[expert] : all; };
    std::vector<LowRank> loras(linear.loras.begin(), linear.loras.end());
    for (LowRank& lora : loras) {
      for (at::Tensor* tensor : {&lora.a, &lora.b, &lora.d_a, &lora.d_b}) *tensor = own(*tensor);
    }
    visit(Linear{.parts = linear.parts_of(expert),
                 .compute = linear.compute,
                 .loras = loras,
                 .bias = own(linear.bias),
                 .d_weights = own(linear.d_weights)},
          [&](const at::Tensor& rows) { return rows.defined() ? rows.slice(0, begin, end) : rows; });
    begin = end;
  }
}

at::Tensor empty_result(const at::Tensor& rows, const Linear& linear, Direction direction) {
  return at::empty({rows.size(0), product_width(linear.parts_of(0), direction)}, rows.options());
}

}  // namespace

void Kernels::add_product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                          float alpha) const {
  if (out.stride(1) == 1) return dense_product(out, a, b, alpha, /*accumulate=*/true);
  dense_product(out.t(), b.t(), a.t(), alpha, /*accumulate=*/true);
}

LinearResult Kernels::linear_forward(Context& context, const at::Tensor& x, const Linear& linear) const {
  if (fused.linear_forward) return fused.linear_forward(context, x, linear);
  const at::Tensor thin = at::empty({x.size(0), total_rank(linear)}, x.options());
  if (!linear.ends.defined()) return {Dense{*this, context, linear}.forward(x, thin), thin};
  const at::Tensor out = empty_result(x, linear, Direction::forward);
  for_experts(linear, [&](const Linear& expert, const auto& rows) {
    rows(out).copy_(Dense{*this, context, expert}.forward(rows(x), rows(thin)));
  });
  return {out, thin};
}

at::Tensor Kernels::linear_backward(Context& context, const at::Tensor& d_out, const at::Tensor& x,
                                    const at::Tensor& thin, const Linear& linear) const {
  if (fused.linear_backward) return fused.linear_backward(context, d_out, x, thin, linear);
  if (!linear.ends.defined()) return Dense{*this, context, linear}.backward(d_out, x, thin);
  at::Tensor d_x = empty_result(d_out, linear, Direction::backward);
  for_experts(linear, [&](const Linear& expert, const auto& rows) {
    rows(d_x).copy_(Dense{*this, context, expert}.backward(rows(d_out), rows(x), rows(thin)));
  });
  return d_x;
}

}  // namespace upcast::kernels
