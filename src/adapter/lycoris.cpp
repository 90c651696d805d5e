// LoHa and LoKr: a full-size delta that is the Hadamard or the Kronecker product of two factors.
#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include "src/adapter/linear_adapter.h"

namespace upcast {
namespace {

using kernels::Direction;

// A matrix that is one parameter, or the product of two.
struct Factor {
  const Parameter* left = nullptr;
  const Parameter* right = nullptr;

  at::Tensor value() const { return right ? left->fp32().mm(right->fp32()) : left->fp32(); }

  void add_gradient(const at::Tensor& gradient) const {
    if (!right) {
      left->gradient.add_(gradient);
      return;
    }
    left->gradient.addmm_(gradient, right->fp32().t());
    right->gradient.addmm_(left->fp32().t(), gradient);
  }
};

// Which parameter is initialised to zero, so that the delta starts at zero.
enum class Zero { none, left, right };

// `rank` 0 gives a single parameter.
Factor add_factor(AdapterSet& adapter, const std::string& name, int64_t rows, int64_t cols, int64_t rank,
                  Zero zero) {
  const auto add = [&](const char* suffix, int64_t m, int64_t n, Zero side) {
    return &adapter.parameters.add({.name = name + suffix,
                                    .shape = {m, n},
                                    .initialise = zero == side ? Initialiser() : uniform_by_fan_in});
  };
  if (rank == 0) return {add("", rows, cols, Zero::left)};
  return {add("_a", rows, rank, Zero::left), add("_b", rank, cols, Zero::right)};
}

class TwoFactors : public LinearAdapter {
 public:
  TwoFactors(const AdapterSet& adapter, const LinearShape& shape, Factor first, Factor second)
      : first_(first),
        second_(second),
        scale_(adapter.targets.alpha(shape.target) / static_cast<double>(adapter.targets.rank(shape.target))),
        values_(shape.out * shape.in) {}

  at::Tensor forward(const Pass& pass, const at::Tensor& x, const kernels::Matrix& base) const override {
    at::Tensor y = pass.frozen(x, base, Direction::forward);
    pass.add_product(y, x, scaled_delta().to(x.scalar_type()).t());
    return y;
  }

  at::Tensor backward(const Pass& pass, const at::Tensor& x, const at::Tensor& dy,
                      const kernels::Matrix& base) const override {
    const at::Tensor d_delta = at::zeros({dy.size(1), x.size(1)}, x.options().dtype(at::kFloat));
    pass.add_product(d_delta, dy.t(), x, static_cast<float>(scale_));
    const auto [d_first, d_second] = split_gradient(d_delta, first_.value(), second_.value());
    first_.add_gradient(d_first);
    second_.add_gradient(d_second);

    at::Tensor dx = pass.frozen(dy, base, Direction::backward);
    pass.add_product(dx, dy, scaled_delta().to(x.scalar_type()));
    return dx;
  }

  Footprint footprint(const Pass& /*pass*/) const override {
    return {.scratch = kFloatBytes * values_ * full_size_matrices()};
  }

  at::Tensor delta(const at::Tensor& /*weight*/) const override { return scaled_delta(); }

 private:
  virtual int64_t full_size_matrices() const = 0;  // how many [out, in] matrices backward holds at once
  virtual at::Tensor combine(const at::Tensor& first, const at::Tensor& second) const = 0;
  virtual std::pair<at::Tensor, at::Tensor> split_gradient(const at::Tensor& gradient,
                                                           const at::Tensor& first,
                                                           const at::Tensor& second) const = 0;

  at::Tensor scaled_delta() const { return combine(first_.value(), second_.value()).mul_(scale_); }

  Factor first_;
  Factor second_;
  double scale_;
  int64_t values_;  // the number of elements in the delta
};

class Hadamard : public TwoFactors {
 public:
  using TwoFactors::TwoFactors;

 private:
  // Both factors, their gradients, and the delta's gradient.
  int64_t full_size_matrices() const override { return 5; }

  at::Tensor combine(const at::Tensor& first, const at::Tensor& second) const override {
    return first * second;
  }

  std::pair<at::Tensor, at::Tensor> split_gradient(const at::Tensor& gradient, const at::Tensor& first,
                                                   const at::Tensor& second) const override {
    return {gradient * second, gradient * first};
  }
};

class Kronecker : public TwoFactors {
 public:
  using TwoFactors::TwoFactors;

 private:
  // The delta's gradient, and the delta in fp32 and in the activation dtype.
  int64_t full_size_matrices() const override { return 3; }

  at::Tensor combine(const at::Tensor& first, const at::Tensor& second) const override {
    return first.kron(second);
  }

  // Rearranged to [first's elements, second's elements], the Kronecker product is an outer product, so each
  // factor's gradient is a matrix-vector product.
  std::pair<at::Tensor, at::Tensor> split_gradient(const at::Tensor& gradient, const at::Tensor& first,
                                                   const at::Tensor& second) const override {
    const at::Tensor outer = gradient.view({first.size(0), second.size(0), first.size(1), second.size(1)})
                                 .transpose(1, 2)
                                 .reshape({first.numel(), second.numel()});
    return {outer.mv(second.flatten()).view_as(first), outer.t().mv(first.flatten()).view_as(second)};
  }
};

// Two divisors whose product is `size`. The first is `wanted` if that divides it, and otherwise the largest
// one up to the square root and, if it is positive, up to `wanted`.
std::pair<int64_t, int64_t> split_size(int64_t size, int64_t wanted) {
  if (wanted > 0 && size % wanted == 0) return {wanted, size / wanted};
  int64_t best = 1;
  for (int64_t divisor = 2; divisor * divisor <= size && (wanted < 0 || divisor <= wanted); ++divisor) {
    if (size % divisor == 0) best = divisor;
  }
  return {best, size / best};
}

}  // namespace

std::unique_ptr<LinearAdapter> add_loha(AdapterSet& adapter, const LinearShape& shape) {
  const int64_t rank = adapter.targets.rank(shape.target);
  const Factor first = add_factor(adapter, shape.module + ".hada_w1", shape.out, shape.in, rank, Zero::none);
  const Factor second =
      add_factor(adapter, shape.module + ".hada_w2", shape.out, shape.in, rank, Zero::right);
  return std::make_unique<Hadamard>(adapter, shape, first, second);
}

std::unique_ptr<LinearAdapter> add_lokr(AdapterSet& adapter, const LinearShape& shape) {
  const int64_t rank = adapter.targets.rank(shape.target);
  const auto [out_first, out_second] = split_size(shape.out, adapter.config.decompose_factor);
  const auto [in_first, in_second] = split_size(shape.in, adapter.config.decompose_factor);
  const auto rank_for = [&](int64_t rows, int64_t cols) {
    return 2 * rank < std::max(rows, cols) ? rank : 0;
  };
  const Factor first =
      add_factor(adapter, shape.module + ".lokr_w1", out_first, in_first,
                 adapter.config.decompose_both ? rank_for(out_first, in_first) : 0, Zero::left);
  const Factor second = add_factor(adapter, shape.module + ".lokr_w2", out_second, in_second,
                                   rank_for(out_second, in_second), Zero::none);
  return std::make_unique<Kronecker>(adapter, shape, first, second);
}

}  // namespace upcast
