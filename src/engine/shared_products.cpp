#include "src/engine/shared_products.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "src/support/fiber.h"

namespace upcast {

using kernels::Context;
using kernels::Linear;

// The arguments lie on the stack of a fiber that has paused.
struct SharedProducts::Product {
  const at::Tensor& x;
  std::span<const kernels::Matrix> parts;
  kernels::Direction direction;
  kernels::Compute compute;
  std::span<const kernels::ExtraDepth> extras;
  at::Tensor result;

  bool is_like(const Product& other) const {
    const auto identity = [](const kernels::Matrix& part) {
      return std::tuple(part.data.const_data_ptr(), part.rows, part.cols, part.transposed);
    };
    return direction == other.direction && compute == other.compute &&
           std::ranges::equal(parts, other.parts, {}, identity, identity);
  }
};

SharedProducts& SharedProducts::of(Context& context) {
  return *context.state<SharedProducts*>();
}

SharedProducts::SharedProducts(const kernels::Kernels& backend, Context& context)
    : backend_(backend), context_(context), composed_(backend), lent_(backend) {
  composed_.fused.linear_forward = nullptr;
  composed_.fused.linear_backward = nullptr;
  composed_.frozen_product =
      lent_.frozen_product = [](Context& own, const at::Tensor& x, std::span<const kernels::Matrix> parts,
                                kernels::Direction direction, kernels::Compute compute,
                                std::span<const kernels::ExtraDepth> extras) {
        Product product{x, parts, direction, compute, extras};
        of(own).waiting_.push_back(&product);
        Fiber::pause();
        return product.result;
      };
  lent_.fused.linear_forward = [](Context& own, const at::Tensor& x, const Linear& linear) {
    return (linear.ends.defined() ? of(own).backend_ : of(own).composed_).linear_forward(own, x, linear);
  };
  lent_.fused.linear_backward = [](Context& own, const at::Tensor& d_out, const at::Tensor& x,
                                   const at::Tensor& thin, const Linear& linear) {
    return (linear.ends.defined() ? of(own).backend_ : of(own).composed_)
        .linear_backward(own, d_out, x, thin, linear);
  };
}

void SharedProducts::run(std::span<const std::function<void()>> lanes) {
  context_.state<SharedProducts*>() = this;
  waiting_.clear();
  run_in_turns(lanes, lanes.size(), [&] { multiply_waiting(); });
}

void SharedProducts::multiply_waiting() {
  for (auto first = waiting_.begin(); first != waiting_.end();) {
    const Product& leader = **first;
    const auto end = std::stable_partition(first, waiting_.end(),
                                           [&](const Product* other) { return other->is_like(leader); });
    multiply({first, end});
    first = end;
  }
  waiting_.clear();
}

void SharedProducts::multiply(std::span<Product* const> alike) const {
  std::vector<at::Tensor> inputs;
  std::vector<kernels::ExtraDepth> extras;
  std::vector<int64_t> rows;
  for (int64_t row = 0; const Product* product : alike) {
    for (const kernels::ExtraDepth& extra : product->extras) extras.emplace_back(extra).row += row;
    inputs.push_back(product->x);
    row += rows.emplace_back(product->x.size(0));
  }
  const Product& first = *alike.front();
  const at::Tensor all = backend_.frozen_product(context_, alike.size() == 1 ? first.x : at::cat(inputs),
                                                 first.parts, first.direction, first.compute, extras);
  for (size_t i = 0; at::Tensor& own : all.split_with_sizes(rows)) alike[i++]->result = std::move(own);
}

}  // namespace upcast
