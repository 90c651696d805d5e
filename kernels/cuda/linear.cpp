// A LoRA linear, dense or with experts. A fused projection's LoRAs act as one pair of factors, A [rank, in]
// and B [out, rank], which lie in spare room around its weights:
//
//     | W  B |    forward    y = [x, x A^T] [W, B]^T
//     | A    |    backward  dx = [dy, dy B] [W; A]
//
// So the low-rank term "rides" in the frozen GEMM, as a longer k. It is rounded with the rest, and no wide
// tensor is read or written for it. Where it cannot ride, the factors lie beside the weights and are a GEMM
// of their own: with fp16 and fp8 operands, and with weights that are used in place but have no spare room.
#include <ATen/ops/empty.h>

#include "kernels/cuda/dropout_args.h"
#include "kernels/cuda/product.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

constexpr int64_t kRankMultiple = 16;  // the depth of one tensor-core instruction

// A layer's operands for this visit. Each has a leading dimension of experts.
struct Operands {
  at::Tensor a;
  at::Tensor b;
  at::Tensor weights;  // with both factors around them; undefined if those do not ride

  int64_t rank() const { return b.size(2); }
  int64_t out() const { return b.size(1); }
};

// With dropout each LoRA sees its own copy of the input, and A has their blocks on its diagonal.
int copies_of_input(const Linear& linear) {
  return linear.dropout > 0 ? static_cast<int>(linear.loras.size()) : 1;
}

LowRankPair pair_of(const Linear& linear, const at::Tensor& all_a, const at::Tensor& all_b, bool gradients) {
  TORCH_CHECK(linear.loras.size() <= kMostParts, "A product on a GPU has at most ", kMostParts, " LoRAs.");
  LowRankPair pair{.all_a = strided(all_a),
                   .all_b = strided(all_b),
                   .rank = all_b.size(-1),
                   .in = linear.parts.front().in_features(),
                   .out = all_b.size(-2),
                   .copies = copies_of_input(linear)};
  int64_t first = 0;
  for (const LowRank& lora : linear.loras) {
    pair.members[pair.count++] = {.a = strided(gradients ? lora.d_a : lora.a),
                                  .b = strided(gradients ? lora.d_b : lora.b),
                                  .first_rank = first,
                                  .rank = lora.rank(),
                                  .column = lora.column,
                                  .out = lora.b.size(-2),
                                  .scale = lora.scale};
    first += lora.rank();
  }
  return pair;
}

Operands prepare(const Linear& linear) {
  const at::ScalarType dtype = activation_dtype(linear.compute);
  const int64_t in = product_width(linear.parts_of(0), Direction::backward);
  const int64_t out = product_width(linear.parts_of(0), Direction::forward);
  int64_t rank = 0;
  for (const LowRank& lora : linear.loras) rank += lora.rank();
  rank = round_up(rank, kRankMultiple);

  at::Tensor weights;
  at::Tensor to_widen;
  if (linear.compute == Compute::bf16 || linear.compute == Compute::fp32) {
    weights = stacked_in_place(linear, dtype);
    if (!weights.defined()) weights = to_widen = empty_stack(linear, dtype, round_up(rank, kSpareMultiple));
    if (weights.size(2) < in + rank) weights.reset();
  }
  const auto beside = [&](int64_t rows, int64_t cols) {
    return at::empty({linear.experts(), rows, cols}, linear.loras.front().a.options());
  };
  const bool a_rides = weights.defined() && linear.dropout == 0;
  Operands operands{
      .a = a_rides ? weights.narrow(1, out, rank).narrow(2, 0, in)
                   : beside(rank, in * copies_of_input(linear)),
      .b = weights.defined() ? weights.narrow(1, 0, out).narrow(2, in, rank) : beside(out, rank),
      .weights = weights};
  stack(linear, to_widen, pair_of(linear, operands.a, operands.b, /*gradients=*/false));
  return operands;
}

// The weights have room for one adapter set's factors, so another set's replace them.
Operands operands_for_visit(Context& context, const Linear& linear) {
  const at::Tensor& first_a = linear.loras.front().a;
  const auto key = visit_key(linear.parts, Prepared::factors);
  const auto make = [&] {
    const Operands made = prepare(linear);
    const at::Tensor dropout_keys = linear.dropout > 0 ? linear.token_keys : at::Tensor();
    return std::vector{made.a, made.b, made.weights, first_a, dropout_keys, linear.parts.front().data};
  };
  if (const std::vector<at::Tensor>& last = context.for_this_visit(key, make);
      last[3].const_data_ptr() != first_a.const_data_ptr() || last[4].defined() != (linear.dropout > 0))
    context.forget(key);
  const std::vector<at::Tensor>& kept = context.for_this_visit(key, make);
  return {kept[0], kept[1], kept[2]};
}

// `rows` and `rank` more columns: its spare ones, or else those of a copy.
at::Tensor with_more_columns(const at::Tensor& rows, int64_t rank) {
  at::Tensor roomy = rows;
  if (spare_after(rows) < rank) {
    roomy =
        empty_rows(rows.size(0), rows.size(1), round_up(rank, kSpareMultiple), rows.options()).copy_(rows);
  }
  return roomy.as_strided({rows.size(0), rows.size(1) + rank}, {roomy.stride(0), 1});
}

DropoutArgs dropout_of(const Linear& linear, const at::Tensor& narrow, const at::Tensor& copies) {
  DropoutArgs args{.narrow = activation_rows(narrow),
                   .copies = activation_rows(copies),
                   .token_keys = longs(linear.token_keys),
                   .tokens = narrow.size(0),
                   .width = narrow.size(1),
                   .probability = linear.dropout};
  for (const LowRank& lora : linear.loras) args.keys[args.count++] = lora.dropout_key;
  return args;
}

// What A multiplies.
at::Tensor input_of_a(const Linear& linear, const at::Tensor& x) {
  if (linear.dropout == 0) return x;
  at::Tensor copies = at::empty({x.size(0), x.size(1) * copies_of_input(linear)}, x.options());
  launch(dropout_of(linear, x, copies));
  return copies;
}

void add_gradients(Context& context, const Linear& linear, const at::Tensor& d_out, const at::Tensor& x,
                   const at::Tensor& thin, const at::Tensor& d_thin) {
  const at::Tensor input = input_of_a(linear, x);
  if (linear.loras.size() == 1) {
    const LowRank& lora = linear.loras.front();
    add_outer_product(context, lora.d_a, d_thin.narrow(1, 0, lora.rank()), input, linear.ends, 1);
    add_outer_product(context, lora.d_b, d_out.narrow(1, lora.column, lora.b.size(-2)),
                      thin.narrow(1, 0, lora.rank()), linear.ends, lora.scale);
    return;
  }
  // Two products for all of them. These wait for memory, so the blocks that belong to no LoRA cost nothing.
  TORCH_CHECK(!linear.ends.defined(), "A product of experts has at most one LoRA.");
  const auto outer_product = [](const at::Tensor& a, const at::Tensor& b) {
    at::Tensor sums = at::empty({a.size(1), b.size(1)}, a.options().dtype(at::kFloat));
    dense_product(sums, a.t(), b, 1, /*accumulate=*/false);
    return sums;
  };
  const at::Tensor d_a = outer_product(d_thin, input);
  const at::Tensor d_b = outer_product(d_out, thin);
  launch(CollectArgs{pair_of(linear, d_a, d_b, /*gradients=*/true)});
}

}  // namespace

LinearResult linear_forward(Context& context, const at::Tensor& x, const Linear& linear) {
  const int64_t width = product_width(linear.parts_of(0), Direction::forward);
  const int64_t padding = linear.pads_rows ? round_up(width, kAlignedValues) - width : 0;
  if (linear.loras.empty() || x.size(0) == 0)
    return {base_product(context, x, linear, Direction::forward, {}, padding)};
  const Operands operands = operands_for_visit(context, linear);
  const bool rides = operands.weights.defined();
  const at::Tensor deep = rides ? with_more_columns(x, operands.rank()) : at::Tensor();
  const at::Tensor thin =
      rides ? deep.slice(1, x.size(1)) : at::empty({x.size(0), operands.rank()}, x.options());
  multiply(context, thin, input_of_a(linear, x), operands.a.mT(), linear.ends, /*accumulate=*/false);
  if (!rides) {
    const ExtraDepth extra{thin, operands.b.mT()};
    return {base_product(context, x, linear, Direction::forward, {&extra, 1}, padding), thin};
  }
  const at::Tensor weights = operands.weights.narrow(1, 0, operands.out()).narrow(2, 0, deep.size(1));
  // A view would keep all of `deep` until backward. Only the input of a dense layer is kept anyway.
  const bool in_kept_input = deep.is_alias_of(x) && !linear.ends.defined();
  return {product(context, deep, weights.mT(), linear.ends, linear.bias, padding),
          in_kept_input ? thin : thin.clone(at::MemoryFormat::Contiguous)};
}

at::Tensor linear_backward(Context& context, const at::Tensor& d_out, const at::Tensor& x,
                           const at::Tensor& thin, const Linear& linear) {
  if (linear.d_weights.defined()) add_outer_product(context, linear.d_weights, d_out, x, linear.ends, 1);
  if (linear.loras.empty() || d_out.size(0) == 0)
    return base_product(context, d_out, linear, Direction::backward, {}, 0);
  const Operands operands = operands_for_visit(context, linear);
  const bool rides = operands.weights.defined() && linear.dropout == 0;
  const at::Tensor deep = rides ? with_more_columns(d_out, operands.rank()) : d_out;
  const at::Tensor d_thin = rides ? deep.slice(1, operands.out()) : at::empty(thin.sizes(), thin.options());
  multiply(context, d_thin, d_out, operands.b, linear.ends, /*accumulate=*/false);
  add_gradients(context, linear, d_out, x, thin, d_thin);

  const int64_t spare = linear.ends.defined() ? 0 : spare_after(x);
  const ExtraDepth extra{d_thin, operands.a};
  at::Tensor d_x =
      operands.weights.defined()
          ? product(context, deep, operands.weights.narrow(1, 0, deep.size(1)).narrow(2, 0, x.size(1)),
                    linear.ends, {}, spare)
          : base_product(context, d_out, linear, Direction::backward, {&extra, linear.dropout == 0 ? 1U : 0U},
                         spare);
  if (linear.dropout == 0) return d_x;
  // The masks stand between A and the input, so this term cannot ride.
  const at::Tensor d_copies = product(context, d_thin, operands.a, {}, {}, 0);
  DropoutArgs masks = dropout_of(linear, d_x, d_copies);
  masks.adds_back = true;
  launch(masks);
  return d_x;
}

}  // namespace upcast::kernels::cuda
