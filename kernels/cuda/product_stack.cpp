// A fused projection's parts, for all its experts, as one tensor that a GEMM can read.
#include <ATen/ops/empty.h>

#include "kernels/cuda/product.h"

namespace upcast::kernels::cuda {
namespace {

int64_t bytes_between(const at::Tensor& first, const at::Tensor& second) {
  return reinterpret_cast<intptr_t>(second.const_data_ptr()) -
         reinterpret_cast<intptr_t>(first.const_data_ptr());
}

bool lies_after(const Matrix& first, const Matrix& other, int64_t bytes) {
  const auto follows = [&](const at::Tensor Matrix::* member) {
    const at::Tensor& a = first.*member;
    const at::Tensor& b = other.*member;
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    return a.dtype() == b.dtype() && a.is_alias_of(b) && bytes_between(a, b) == bytes;
  };
  const auto form = [](const Matrix& m) {
    return std::tie(m.encoding, m.rows, m.cols, m.transposed, m.block_rows, m.block_cols, m.spare);
  };
  return form(first) == form(other) && follows(&Matrix::data) && follows(&Matrix::scales) &&
         follows(&Matrix::nested);
}

// The bytes from each expert to the next, if all have one format and lie evenly. Only a checkpoint that
// stores a layer's experts in several formats has none.
std::optional<int64_t> spacing_of(const Linear& linear) {
  if (linear.experts() == 1) return 0;
  const size_t each = linear.parts_of(0).size();
  const int64_t spacing = bytes_between(linear.parts[0].data, linear.parts[each].data);
  for (size_t i = each; i < linear.parts.size(); ++i) {
    if (spacing <= 0 || !lies_after(linear.parts[i - each], linear.parts[i], spacing)) return {};
  }
  return spacing;
}

bool is_one_transposed(Parts parts) {
  return parts.size() == 1 && parts.front().transposed;
}

// `weights` starts with the expert that has these parts.
void add_parts(StackArgs& args, Parts parts, const at::Tensor& weights) {
  TORCH_CHECK(parts.size() <= kMostParts, "A product on a GPU has at most ", kMostParts, " parts.");
  int64_t row = 0;
  for (const Matrix& part : parts) {
    const at::Tensor place = weights.narrow(1, row, part.out_features());
    args.parts[args.count++] = {source(part), strided(part.transposed ? place.mT() : place)};
    row += part.out_features();
  }
}

}  // namespace

Strided strided(const at::Tensor& matrices) {
  return {anywhere(matrices), matrices.dim() == 3 ? matrices.stride(0) : 0, matrices.stride(-2),
          matrices.stride(-1)};
}

at::Tensor stacked_in_place(const Linear& linear, at::ScalarType dtype) {
  const Parts parts = linear.parts_of(0);
  const Matrix& first = parts.front();
  const int64_t pitch = first.cols + first.spare;
  int64_t rows = 0;
  for (const Matrix& part : parts) {
    const bool follows = part.data.is_alias_of(first.data) && part.spare == first.spare &&
                         part.data.storage_offset() == first.data.storage_offset() + rows * pitch;
    const bool ready = part.encoding == Encoding::plain && part.data.scalar_type() == dtype &&
                       (!part.transposed || parts.size() == 1);
    if (!follows || !ready) return {};
    rows += part.rows;
  }
  const std::optional<int64_t> spacing = spacing_of(linear);
  if (!spacing) return {};
  const int64_t step =
      linear.experts() == 1 ? (rows + first.spare) * pitch : *spacing / first.data.element_size();
  const at::Tensor stored =
      first.data.as_strided({linear.experts(), rows + first.spare, pitch}, {step, pitch, 1});
  return first.transposed ? stored.mT() : stored;
}

at::Tensor empty_stack(const Linear& linear, at::ScalarType dtype, int64_t spare) {
  const Parts parts = linear.parts_of(0);
  const int64_t out = product_width(parts, Direction::forward) + spare;
  const int64_t in = product_width(parts, Direction::backward) + spare;
  const auto options = parts.front().data.options().dtype(dtype);
  return is_one_transposed(parts) ? at::empty({linear.experts(), in, out}, options).mT()
                                  : at::empty({linear.experts(), out, in}, options);
}

void stack(const Linear& linear, const at::Tensor& weights, const LowRankPair& factors) {
  StackArgs args{.experts = linear.experts(), .factors = factors};
  const std::optional<int64_t> spacing = weights.defined() ? spacing_of(linear) : std::nullopt;
  if (spacing) {
    args.spacing = *spacing;
    add_parts(args, linear.parts_of(0), weights);
  }
  launch(args);
  for (int64_t expert = 0; weights.defined() && !spacing && expert < linear.experts(); ++expert) {
    StackArgs alone{};
    add_parts(alone, linear.parts_of(expert), weights.narrow(0, expert, 1));
    launch(alone);
  }
}

at::Tensor stacked(Context& context, const Linear& linear, at::ScalarType dtype) {
  const auto key = visit_key(linear.parts, dtype == at::kHalf ? Prepared::weights_fp16 : Prepared::weights);
  return context.for_this_visit(key, [&] {
    at::Tensor weights = stacked_in_place(linear, dtype);
    if (!weights.defined()) stack(linear, weights = empty_stack(linear, dtype, 0));
    const Parts parts = linear.parts_of(0);
    return std::vector{weights.narrow(1, 0, product_width(parts, Direction::forward))
                           .narrow(2, 0, product_width(parts, Direction::backward)),
                       parts.front().data};
  })[0];
}

}  // namespace upcast::kernels::cuda
