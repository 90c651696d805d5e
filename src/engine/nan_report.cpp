#include "src/engine/nan_report.h"

#include <fmt/ranges.h>

#include <cmath>

#include "dist/numbers.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr std::string_view kLowerRate =
    "lower optimizer.learning_rate, and keep optimizer.max_grad_norm on. Start again in a new output, or "
    "from a checkpoint before this with checkpoint.from and "
    "checkpoint.allow_changes=[optimizer.learning_rate]";

// Trained adapters stay below about 1, and copies of pretrained weights well below this.
constexpr double kDivergedValue = 1e3;

// Collective, like the next: a rank may hold only some of the experts.
double largest_value(dist::Job& job, const Parameters& parameters) {
  const double own = parameters.values().numel() == 0 ? 0 : parameters.values().abs().max().item<double>();
  double largest = 0;
  for (const std::vector<double>& other : dist::all_gather_numbers<double>(job, {own})) {
    if (std::isnan(other.front()) || other.front() > largest) largest = other.front();
  }
  return largest;
}

std::optional<std::string> first_not_finite(dist::Job& job, const Parameters& parameters,
                                            at::Tensor Parameter::* tensor) {
  const auto own = std::ranges::find_if(parameters.all(), [&](const Parameter& parameter) {
    const at::Tensor& values = parameter.*tensor;  // a frozen set has no gradients
    return values.defined() && !values.isfinite().all().item<bool>();
  });
  const auto index = static_cast<size_t>(own - parameters.all().begin());
  const size_t first = std::ranges::min(dist::all_gather_numbers<size_t>(job, {index})).front();
  return first < parameters.all().size() ? std::optional(parameters.all()[first].name) : std::nullopt;
}

// `largest` is the adapter's largest_value().
std::string remedy(const Engine& engine, double largest, TensorKind kind, bool updated) {
  if (kind == TensorKind::base_weight) {
    return "The base model holds this value, so no setting will help: "
           "check model.path, and fetch the model again";
  }
  if (!(largest < kDivergedValue)) {
    if (updated)
      return fmt::format("Training has diverged: the adapter's largest value is {:.3g}. To prevent it, {}",
                         largest, kLowerRate);
    return fmt::format(
        "The starting adapter's largest value is {:.3g}: check adapter.init_from and the base model",
        largest);
  }
  if (engine.platform().compute == kernels::Compute::fp16) {
    return fmt::format("fp16 ends at 65504. Use precision.compute=bf16 or fp32{}",
                       kind == TensorKind::gradient ? ", or lower precision.loss_scale.minimum" : "");
  }
  if (kind == TensorKind::gradient) {
    return "A gradient grows like this through norms whose input is nearly zero. "
           "If the example has tokens that the model was not trained on, use model.untrained_rows=repair; "
           "otherwise lower optimizer.learning_rate";
  }
  if (updated) return fmt::format("If the loss had been rising, {}", kLowerRate);
  return "The value is beyond even fp32's range before any update: "
         "check the weights of model.path, and adapter.lora_alpha";
}

std::string describe(const Engine& engine, double largest, const TokenStore& store, const Finding& finding,
                     bool updated) {
  std::string text =
      fmt::format("  first non-finite tensor: {}, which holds {}\n  met by: rank {}\n", finding.tensor,
                  finding.is_nan ? "NaN" : "inf", engine.platform().job.rank());
  if (finding.example) text += fmt::format("  example: {}\n", store.origin(*finding.example));
  if (!finding.before.empty()) text += "  largest magnitudes before it:\n";
  for (const auto& [name, magnitude] : finding.before)
    text += fmt::format("    {:9.3g}  {}\n", magnitude, name);
  return text + remedy(engine, largest, finding.kind, updated);
}

void replay(Engine& engine, const TokenStore& store, const Task& task, Walk walk, bool updated,
            bool checks_weights) {
  Probe probe(checks_weights);
  walk.probe = &probe;
  engine.run({&task, 1}, walk);

  const double largest = largest_value(engine.platform().job, task.adapter->parameters);
  Json mine;
  if (probe.finding())
    mine = {probe.finding()->visit, describe(engine, largest, store, *probe.finding(), updated)};
  Json first;
  for (const std::string& text :
       engine.platform().job.all_gather(mine.dump(-1, ' ', false, Json::error_handler_t::replace))) {
    Json finding = Json::parse(text);
    if (!finding.is_null() && (first.is_null() || finding[0] < first[0])) first = std::move(finding);
  }
  if (!first.is_null())
    throw NumericalError("{} met a value that is not finite.\n{}", walk.activity,
                         first[1].get<std::string>());
}

}  // namespace

void probe_batch(Engine& engine, const TokenStore& store, const Task& task, const Walk& walk, bool updated) {
  replay(engine, store, task, walk, updated, /*checks_weights=*/false);
}

void report_failure(Engine& engine, const TokenStore& store, const Task& task, const Walk& walk,
                    bool updated) {
  replay(engine, store, task, walk, updated, /*checks_weights=*/true);
  // Every activation and its gradient was finite, so a sum over tokens or ranks overflowed.
  dist::Job& job = engine.platform().job;
  const auto parameter = first_not_finite(job, task.adapter->parameters, &Parameter::gradient);
  if (!parameter) {
    throw NumericalError(
        "{} met a value that is not finite, but a replay of the same batch did not. That points at "
        "faulty hardware or a faulty kernel: run `upcast doctor`, or try parallel.kernels=reference",
        walk.activity);
  }
  throw NumericalError(
      "{} met a value that is not finite.\n  first non-finite tensor: the gradient of {} (backward), "
      "summed over all examples and ranks\n{}",
      walk.activity, *parameter,
      remedy(engine, largest_value(job, task.adapter->parameters), TensorKind::gradient, updated));
}

void require_finite_adapter(const Platform& platform, const Parameters& parameters, std::string_view when) {
  const auto squares = platform.kernels->sum_of_squares(parameters.values().to(at::kFloat)).item<double>();
  if (std::ranges::all_of(platform.job.all_gather(std::isfinite(squares) ? "" : "not finite"),
                          &std::string::empty))
    return;
  throw NumericalError("{} is not finite {}, so it was not saved. Training has diverged: {}",
                       first_not_finite(platform.job, parameters, &Parameter::value).value_or("the adapter"),
                       when, kLowerRate);
}

}  // namespace upcast
