#include "src/train/optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include "src/support/error.h"

namespace upcast {

using dist::Range;
using dist::StatePlacement;
using kernels::kMomentBlock;

Optimizer::Optimizer(const Platform& platform, const Config& config, const Parameters& parameters)
    : platform_(platform),
      config_(config.optimizer),
      parameters_(parameters),
      placement_(dist::place_state(config.parallel.shard_optimizer, platform.world->size())),
      mine_(dist::held_range(placement_, parameters.values().numel(), platform.world->rank(),
                             platform.world->size())) {
  for (const Parameter& parameter : parameters.all()) {
    const Range part = Range{parameter.offset, parameter.padded_size()}.within(mine_);
    const bool decays = parameter.decays && config_.weight_decay != 0;
    if (part.size == 0) continue;
    if (runs_.empty() || runs_.back().second != decays) runs_.emplace_back(Range{part.first, 0}, decays);
    runs_.back().first.size += part.size;
  }

  const at::TensorOptions fp32 = parameters.gradients().options();
  for (kernels::Moment& moment : moments_) {
    moment = config_.name == OptimizerName::adamw
                 ? kernels::Moment{at::zeros({mine_.size}, fp32)}
                 : kernels::Moment{at::zeros({mine_.size}, fp32.dtype(at::kByte)),
                                   at::zeros({mine_.size / kMomentBlock}, fp32)};
  }
}

void Optimizer::step(int64_t step, double learning_rate, double loss_scale, double gradient_norm) {
  constexpr double kClipEps = 1e-6;  // as in torch's clip_grad_norm_
  const double clip =
      config_.max_grad_norm > 0 ? std::min(1.0, config_.max_grad_norm / (gradient_norm + kClipEps)) : 1;
  for (const auto& entry : runs_) {
    const Range& run = entry.first;
    const auto of_moment = [&](const kernels::Moment& moment) {
      const int64_t first = run.first - mine_.first;
      return kernels::Moment{moment.data.narrow(0, first, run.size),
                             moment.scales.defined()
                                 ? moment.scales.narrow(0, first / kMomentBlock, run.size / kMomentBlock)
                                 : at::Tensor()};
    };
    const at::Tensor values = parameters_.values().narrow(0, run.first, run.size);
    const at::Tensor wide = values.to(at::kFloat);
    platform_.kernels->adamw(wide, parameters_.gradients().narrow(0, run.first, run.size),
                             of_moment(moments_[0]), of_moment(moments_[1]),
                             {.gradient_factor = clip / loss_scale,
                              .learning_rate = learning_rate,
                              .beta1 = config_.betas.first,
                              .beta2 = config_.betas.second,
                              .eps = config_.eps,
                              .weight_decay = entry.second ? config_.weight_decay : 0,
                              .step = step});
    if (!wide.is_same(values)) values.copy_(wide);
  }
  if (placement_ == StatePlacement::owned) {
    platform_.world->all_gather(parameters_.values(), parameters_.values().narrow(0, mine_.first, mine_.size))
        ->wait();
  }
  parameters_.refresh_working();
}

void Optimizer::for_each_part(const std::function<void(SavedTensor)>& visit) const {
  const std::array<std::string, 2> groups = {"exp_avg", "exp_avg_sq"};
  for (size_t i = 0; i < moments_.size(); ++i) {
    const kernels::Moment& moment = moments_[i];
    const bool coded = moment.scales.defined();
    for (const Parameter& parameter : parameters_.all()) {
      // 8-bit moments are saved with their padding, so that every quantisation block is whole.
      const int64_t size = coded ? parameter.padded_size() : parameter.size();
      const Range part = Range{parameter.offset, size}.within(mine_);
      const auto add = [&](const std::string& group, const at::Tensor& flat, int64_t unit,
                           std::vector<int64_t> shape) {
        visit({group + "/" + parameter.name,
               flat.narrow(0, (part.first - mine_.first) / unit, part.size / unit),
               SavedTensor::Part{std::move(shape),
                                 std::clamp<int64_t>(part.first - parameter.offset, 0, size) / unit}});
      };
      add(groups[i], moment.data, 1, coded ? std::vector{size} : parameter.shape);
      if (coded) add(groups[i] + "_scales", moment.scales, kMomentBlock, {size / kMomentBlock});
    }
  }
}

std::vector<SavedTensor> Optimizer::saved() const {
  std::vector<SavedTensor> tensors;
  for_each_part([&](SavedTensor tensor) {
    if (placement_ == StatePlacement::replicated)
      tensor = {tensor.name, tensor.data.view(tensor.part->shape)};
    tensors.push_back(std::move(tensor));
  });
  return tensors;
}

void Optimizer::restore(const Checkpoint& checkpoint) {
  for_each_part([&](const SavedTensor& tensor) {
    const TensorInfo& stored = checkpoint.info(tensor.name);
    if (stored.dtype != tensor.data.scalar_type() || stored.shape != tensor.part->shape) {
      throw InputError(
          "{} holds {} as {} [{}], and this run needs {} [{}]: "
          "the optimizer and the adapter's shapes cannot change on resume",
          checkpoint.location(), tensor.name, dtype_name(stored.dtype), fmt::join(stored.shape, ", "),
          dtype_name(tensor.data.scalar_type()), fmt::join(tensor.part->shape, ", "));
    }
    const at::Tensor host = at::empty(tensor.data.sizes(), stored.dtype);
    checkpoint.read(tensor.name, tensor.part->first * host.element_size(), tensor_bytes(host));
    tensor.data.copy_(host);
  });
}

}  // namespace upcast
