#include "src/train/optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include "dist/together.h"
#include "src/engine/replicas.h"
#include "src/support/error.h"
#include "src/train/parameter_values.h"
#include "src/train/rate_factors.h"

namespace upcast {

using dist::Range;
using dist::StatePlacement;
using kernels::kMomentBlock;

Range Optimizer::Pool::share(StatePlacement under) const {
  const Range own = dist::held_range(under, region.size, replicas->rank(), replicas->size());
  return {region.first + own.first, own.size};
}

kernels::Moment Optimizer::Pool::part(const kernels::Moment& moment, Range range) const {
  const int64_t first = range.first - mine.first;
  return {moment.data.narrow(0, first, range.size),
          moment.scales.defined() ? moment.scales.narrow(0, first / kMomentBlock, range.size / kMomentBlock)
                                  : at::Tensor()};
}

Optimizer::Optimizer(const Platform& platform, dist::Mesh& mesh, const Config& config,
                     const Parameters& parameters)
    : platform_(platform), config_(config.optimizer), parameters_(parameters) {
  const auto places = parameters.places(0, parameters.size());
  for (const Parameters::Region region : {Parameters::kCommon, Parameters::kDivided}) {
    if (places.at(region)) pools_.push_back(make_pool(mesh, region, config.parallel.shard_optimizer));
  }
}

Optimizer::Pool Optimizer::make_pool(dist::Mesh& mesh, Parameters::Region region, bool is_sharded) const {
  Pool pool{region == Parameters::kDivided, parameters_.regions().at(region), &replicas_of(mesh, region)};
  pool.placement = dist::place_state(is_sharded, pool.replicas->size());
  pool.mine = pool.share(pool.placement);
  for (const Parameter& parameter : parameters_.all()) {
    const Range part = Range{parameter.place, parameter.padded_held()}.within(pool.mine);
    const bool decays = parameter.decays && config_.weight_decay != 0 && config_.rate_multipliers.empty();
    if (part.size == 0) continue;
    if (pool.runs.empty() || pool.runs.back().second != decays)
      pool.runs.emplace_back(Range{part.first, 0}, decays);
    pool.runs.back().first.size += part.size;
  }

  const at::TensorOptions fp32 = parameters_.gradients().options();
  for (kernels::Moment& moment : pool.moments) {
    moment = config_.name == OptimizerName::adamw
                 ? kernels::Moment{at::zeros({pool.mine.size}, fp32)}
                 : kernels::Moment{at::zeros({pool.mine.size}, fp32.dtype(at::kByte)),
                                   at::zeros({pool.mine.size / kMomentBlock}, fp32)};
  }
  if (!config_.rate_multipliers.empty()) set_rates(pool);
  return pool;
}

void Optimizer::set_rates(Pool& pool) const {
  constexpr int64_t kBlock = Parameters::kAlignment;
  const std::vector<double> factors = rate_factors(config_, parameters_);
  const at::Tensor rates = at::zeros({pool.mine.size / kBlock, 1}, at::kFloat);
  const at::Tensor decays = rates.clone();
  for (size_t index = 0; index < factors.size(); ++index) {
    const Parameter& parameter = parameters_.all()[index];
    const Range part = Range{parameter.place, parameter.padded_held()}.within(pool.mine);
    if (part.size == 0) continue;
    const int64_t first = (part.first - pool.mine.first) / kBlock;
    rates.narrow(0, first, part.size / kBlock).fill_(factors[index]);
    if (parameter.decays)
      decays.narrow(0, first, part.size / kBlock).fill_(factors[index] * config_.weight_decay);
  }
  pool.rates = rates.to(platform_.device());
  pool.decays = decays.to(platform_.device());
}

// LoRA's A and B take turns in the buffer, so a kernel for each stretch of one rate would be one for each
// tensor. Instead, AdamW at a rate and a decay of 1, on the gradients themselves, replaces them with the
// update for a rate of 1, which is then scaled block by block.
void Optimizer::step_at_own_rates(const Pool& pool, Range run, const at::Tensor& values,
                                  kernels::AdamStep step) const {
  const double rate = std::exchange(step.learning_rate, 1);
  step.weight_decay = 1;
  const at::Tensor update = parameters_.gradients().narrow(0, run.first, run.size);
  platform_.kernels->adamw(update, update, pool.part(pool.moments[0], run), pool.part(pool.moments[1], run),
                           step);

  const int64_t blocks = run.size / Parameters::kAlignment;
  const auto times = [&](const at::Tensor& factors, double by) {
    return factors.narrow(0, 0, blocks).mul(by);
  };
  if (config_.weight_decay != 0) values.view({blocks, -1}).mul_(times(pool.decays, -rate).add_(1));
  update.view({blocks, -1}).mul_(times(pool.rates, rate));
  values.add_(update);
}

void Optimizer::step(int64_t step, double learning_rate, double loss_scale, double gradient_norm) {
  constexpr double kClipEps = 1e-6;  // as in torch's clip_grad_norm_
  const double clip =
      config_.max_grad_norm > 0 ? std::min(1.0, config_.max_grad_norm / (gradient_norm + kClipEps)) : 1;
  const auto values_in = [&](Range range) { return parameters_.values().narrow(0, range.first, range.size); };
  for (const Pool& pool : pools_) {
    for (const auto& [run, decays] : pool.runs) {
      const at::Tensor values = values_in(run);
      const at::Tensor wide = values.to(at::kFloat);
      const kernels::AdamStep adam{.gradient_factor = clip / loss_scale,
                                   .learning_rate = learning_rate,
                                   .beta1 = config_.betas.first,
                                   .beta2 = config_.betas.second,
                                   .eps = config_.eps,
                                   .weight_decay = decays ? config_.weight_decay : 0,
                                   .step = step};
      if (pool.rates.defined()) {
        step_at_own_rates(pool, run, wide, adam);
      } else {
        platform_.kernels->adamw(wide, parameters_.gradients().narrow(0, run.first, run.size),
                                 pool.part(pool.moments[0], run), pool.part(pool.moments[1], run), adam);
      }
      if (!wide.is_same(values)) values.copy_(wide);
    }
    if (pool.placement == StatePlacement::owned)
      pool.replicas->all_gather(values_in(pool.region), values_in(pool.mine))->wait();
  }
  parameters_.refresh_working();
}

void Optimizer::for_each_part(const Pool& pool, Range range,
                              const std::function<void(SavedTensor, size_t)>& visit) const {
  const std::array<std::string, 2> groups = {"exp_avg", "exp_avg_sq"};
  for (size_t i = 0; i < pool.moments.size(); ++i) {
    const bool coded = pool.moments[i].scales.defined();
    for (size_t index = 0; index < parameters_.all().size(); ++index) {
      const Parameter& parameter = parameters_.all()[index];
      if (parameter.is_divided != pool.is_divided) continue;
      // 8-bit moments are saved with their padding, so that every quantisation block is whole.
      const int64_t held = coded ? parameter.padded_held() : parameter.held.size;
      const Range part = Range{parameter.place, held}.within(range);
      const int64_t first = parameter.held.first + std::clamp<int64_t>(part.first - parameter.place, 0, held);
      const kernels::Moment own = pool.part(pool.moments[i], part);
      const int64_t size = parameter.padded_size();
      visit({groups[i] + "/" + parameter.name, own.data,
             SavedTensor::Part{coded ? std::vector{size} : parameter.shape, first}},
            index);
      if (coded) {
        visit({groups[i] + "_scales/" + parameter.name, own.scales,
               SavedTensor::Part{{size / kMomentBlock}, first / kMomentBlock}},
              index);
      }
    }
  }
}

std::vector<SavedTensor> Optimizer::saved() const {
  std::vector<SavedTensor> tensors;
  for (const Pool& pool : pools_) {
    for_each_part(pool, pool.mine, [&](SavedTensor tensor, size_t index) {
      if (pool.placement == StatePlacement::replicated)
        tensor = saved_replica(platform_.job, parameters_, index, tensor.name, tensor.data, *tensor.part);
      tensors.push_back(std::move(tensor));
    });
  }
  return tensors;
}

void Optimizer::restore(const Checkpoint& checkpoint) {
  const auto read = [&](const SavedTensor& tensor, size_t /*index*/) {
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
  };
  const dist::Job::LongWork patience(platform_.job, "loading the optimizer's moments");
  dist::together(platform_.job, [&] {
    for (const Pool& pool : pools_) for_each_part(pool, pool.share(StatePlacement::owned), read);
    return "";
  });
  for (const Pool& pool : pools_) {
    if (pool.placement == StatePlacement::owned) continue;
    for (const kernels::Moment& moment : pool.moments) {
      const kernels::Moment own = pool.part(moment, pool.share(StatePlacement::owned));
      pool.replicas->all_gather(moment.data, own.data)->wait();
      if (own.scales.defined()) pool.replicas->all_gather(moment.scales, own.scales)->wait();
    }
  }
}

}  // namespace upcast
