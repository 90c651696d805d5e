#include "src/adapter/decomposition.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "src/adapter/lora.h"
#include "src/base/codecs/packed_matrix.h"
#include "src/support/error.h"

namespace upcast {
namespace {

at::Tensor turned(const at::Tensor& matrix, bool turn) {
  return turn ? matrix.t() : matrix;
}

// Subspace iteration from random directions, as torch.svd_lowrank does it. Its columns are orthonormal.
at::Tensor leading_basis(const at::Tensor& matrix, const at::Tensor& directions, int64_t iterations) {
  const auto orthonormal = [](const at::Tensor& columns) { return std::get<0>(at::linalg_qr(columns)); };
  at::Tensor basis = orthonormal(matrix.mm(directions));
  for (int64_t i = 0; i < iterations; ++i) basis = orthonormal(matrix.mm(orthonormal(matrix.t().mm(basis))));
  return basis;
}

// The factors for which scale * B A is nearest to `matrix`, [out, in], with the singular values split evenly.
// Ranks that the matrix has no use for stay as in `usual`: with both factors zero, they would never train.
Factors leading_factors(const at::Tensor& matrix, double scale, const Factors& usual, int64_t iterations) {
  const at::Tensor basis = iterations > 0 ? leading_basis(matrix, usual.a.t(), iterations) : at::Tensor();
  const auto [u, s, vh] =
      at::linalg_svd(basis.defined() ? basis.t().mm(matrix) : matrix, /*full_matrices=*/false);
  const int64_t used = std::min(usual.a.size(0), (s > 0).sum().item<int64_t>());
  const at::Tensor roots = (s.narrow(0, 0, used) / scale).sqrt();
  Factors factors{usual.a.clone(), usual.b.clone()};
  factors.a.narrow(0, 0, used).copy_(roots.unsqueeze(1) * vh.narrow(0, 0, used));
  factors.b.narrow(1, 0, used).copy_((basis.defined() ? basis.mm(u) : u).narrow(1, 0, used) * roots);
  return factors;
}

// What loading makes of `values`, which lie as the request has them.
at::Tensor as_quantised(const at::Tensor& values, const Weight& weight, const kernels::Kernels& kernels) {
  const at::Tensor bytes = at::zeros({weight.bytes}, values.options().dtype(at::kByte));
  const kernels::Matrix matrix = view_matrix(weight.format, weight.rows, weight.cols, bytes, 0);
  kernels.quantise(matrix, turned(values, weight.flipped()).contiguous());
  const at::Tensor widened = values.new_empty({weight.rows, weight.cols});
  kernels.widen(matrix, widened);
  return turned(widened, weight.flipped());
}

}  // namespace

bool is_decomposed(const AdapterConfig& config) {
  return config.init_lora_weights == LoraInit::pissa || config.init_lora_weights == LoraInit::loftq;
}

bool shifts_base(const AdapterConfig& config) {
  return config.init_lora_weights == LoraInit::pissa || (is_decomposed(config) && config.loftq_iter > 1);
}

void check_decomposable(const AdapterSet& set, const BaseLayout& layout, bool is_new) {
  if (!is_decomposed(set.config)) return;
  const std::string_view method = choice_name(set.config.init_lora_weights);
  bool quantises = false;
  for (const LoraModule& lora : set.loras) {
    if (!lora.weight || lora.weight->row_count >= 0) {
      throw InputError(
          "adapter.init_lora_weights: {} cannot start {}. It takes linear layers, and no embedding, head or "
          "experts. Leave that out of the adapter's targets, or set adapter.init_lora_weights=true",
          method, lora.target);
    }
    const Weight weight = layout.resolve(*lora.weight);
    if (weight.stored->format.quantised() && (is_new || shifts_base(set.config))) {
      throw InputError(
          "adapter.init_lora_weights: {} needs the weights from before they were quantised, and model.path "
          "has "
          "{} in {}. Use the model in 16 bits, with model.storage to quantise it",
          method, lora.weight->name, weight.stored->format.name());
    }
    quantises |= weight.format.quantised();
  }
  if (is_new && set.config.init_lora_weights == LoraInit::loftq && !quantises) {
    throw InputError(
        "adapter.init_lora_weights: loftq makes up for what quantising loses, and model.storage={} quantises "
        "no "
        "adapted weight. Set model.storage=nf4, or adapter.init_lora_weights=true",
        choice_name(layout.storage()));
  }
}

WeightShift shift_by(const Factors& factors, const AdapterSet& set, const LoraModule& lora) {
  const double scale = lora_scale(set, lora.target);
  return lora.weight->transposed ? WeightShift{factors.a.t(), factors.b.t(), scale}
                                 : WeightShift{factors.b, factors.a, scale};
}

NamedTensors shift_factors(const AdapterSet& set, const BaseSource& source) {
  NamedTensors factors;
  if (!source.has_shifts()) return factors;
  for (const LoraModule& lora : set.loras) {
    const WeightShift& shift = *source.shift_of(lora.weight.value().name);
    factors[lora.a->name + kShiftEnding] = lora.weight->transposed ? shift.left.t() : shift.right;
    factors[lora.b->name + kShiftEnding] = lora.weight->transposed ? shift.right.t() : shift.left;
  }
  return factors;
}

Decomposition decompose(const AdapterSet& set, const LoraModule& lora, const BaseLayout& layout,
                        const kernels::Kernels& kernels, at::Device device, uint64_t seed) {
  const WeightRequest& request = lora.weight.value();
  const at::Tensor original =
      BaseLayout(layout.source().with_shifts(nullptr), Storage::automatic).read(request).to(device);
  if (!original.isfinite().all().item<bool>())
    throw NumericalError("{} holds a NaN or an infinity, so it has no SVD. Check model.path", request.name);

  const Factors usual{starting_values(*lora.a, seed).to(device), starting_values(*lora.b, seed).to(device)};
  // The shift is rounded as the parameters will be, so that the two cancel.
  const auto as_held = [&](const at::Tensor& factor) {
    return factor.to(lora.a->value.scalar_type()).to(at::kFloat);
  };
  const auto factors_of = [&](const at::Tensor& matrix) {
    const Factors exact = leading_factors(turned(matrix, request.transposed), lora_scale(set, lora.target),
                                          usual, set.config.pissa_niter);
    return Factors{as_held(exact.a), as_held(exact.b)};
  };

  Factors start = usual;
  Factors shift = usual;
  if (set.config.init_lora_weights == LoraInit::pissa) {
    start = shift = factors_of(original);
  } else if (const Weight weight = layout.resolve(request); weight.format.quantised()) {
    for (int64_t i = 0; i < set.config.loftq_iter; ++i) {
      shift = start;
      start = factors_of(original -
                         as_quantised(shift_by(shift, set, lora).subtracted_from(original), weight, kernels));
    }
  }
  return {{start.a.cpu(), start.b.cpu()}, {shift.a.cpu(), shift.b.cpu()}};
}

}  // namespace upcast
