#include "kernels/checks/trial.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "kernels/random.h"

namespace upcast::kernels::checks {
namespace {

std::vector<double> elements(const at::Tensor& tensor) {
  const at::Tensor values = tensor.cpu().to(at::kDouble).contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

double largest_finite(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

std::string layout(const at::Tensor& tensor) {
  return fmt::format("{} [{}]", c10::toString(tensor.scalar_type()), fmt::join(tensor.sizes(), ", "));
}

std::string difference(const at::Tensor& actual, const Output& expected) {
  if (!actual.defined()) return "is missing";
  if (layout(actual) != layout(expected.values)) {
    return fmt::format("is {}, not {}", layout(actual), layout(expected.values));
  }
  const std::vector<double> found = elements(actual);
  const std::vector<double> wanted = elements(expected.values);
  const size_t run = expected.scale == Scale::row ? actual.size(-1) : wanted.size();
  const double last_place = actual.element_size() == 2 ? float_format(actual.scalar_type()).epsilon : 0;
  for (size_t first = 0; first < wanted.size(); first += run) {
    const double scale =
        expected.scale == Scale::one ? 1 : largest_finite(std::span(wanted).subspan(first, run));
    for (size_t i = first; i < first + run; ++i) {
      bool agrees = found[i] == wanted[i] || (std::isnan(found[i]) && std::isnan(wanted[i]));
      if (expected.tolerance > 0) {
        const double allowed = expected.tolerance * scale + last_place * std::abs(wanted[i]);
        agrees =
            std::isfinite(wanted[i]) ? std::abs(found[i] - wanted[i]) <= allowed : !std::isfinite(found[i]);
      }
      if (!agrees) {
        return fmt::format("has {:.9g} instead of {:.9g} at element {} of {}", found[i], wanted[i], i,
                           layout(actual));
      }
    }
  }
  return {};
}

}  // namespace

at::Tensor Trial::uniform(at::IntArrayRef shape, float low, float high) {
  at::Tensor values = at::empty(shape, at::kFloat);
  const uint64_t key = random_bits(0, draws_++);
  auto* data = values.data_ptr<float>();
  for (int64_t i = 0, count = values.numel(); i < count; ++i)
    data[i] = low + (high - low) * random_unit(key, i);
  return values;
}

at::Tensor Trial::integers(at::IntArrayRef shape, int64_t end) {
  return uniform(shape, 0, static_cast<float>(end)).to(at::kLong).clamp_max(end - 1);
}

at::Tensor Trial::place(const at::Tensor& values, std::optional<at::ScalarType> dtype) const {
  return values.to(dtype.value_or(values.scalar_type())).to(device_);
}

Case make_case(std::string operation, std::string name, std::function<Outputs(Trial&)> body,
               std::optional<Compute> compute) {
  auto run = [body = std::move(body)](const Kernels& kernels, Context& context,
                                      at::Device device) -> std::string {
    Trial tested(kernels, device);
    Outputs actual;
    {
      std::swap(tested.context, context);
      const auto give_back = c10::make_scope_exit([&] { std::swap(tested.context, context); });
      tested.context.taken.reset();
      actual = body(tested);
    }
    // One shortcut, fp8_blocks, rounds differently from the others, and the reference must follow.
    Trial reference(reference_kernels(), at::kCPU);
    reference.context.withheld = ~context.taken;
    const Outputs expected = body(reference);
    for (size_t i = 0; i < expected.size(); ++i) {
      Output wanted = expected[i];
      wanted.tolerance = actual[i].tolerance;  // it may depend on the device under test
      const std::string problem = difference(actual[i].values, wanted);
      if (!problem.empty()) return fmt::format("{} {}", expected[i].name, problem);
    }
    return {};
  };
  return {std::move(operation), std::move(name), std::move(run), compute};
}

Segments make_segments(const Trial& trial, const std::vector<int64_t>& lengths) {
  Segments segments{.offsets = {0}};
  for (const int64_t length : lengths) {
    segments.offsets.push_back(segments.offsets.back() + length);
    segments.longest = std::max(segments.longest, length);
  }
  segments.device_offsets = trial.place(
      at::from_blob(segments.offsets.data(), {std::ssize(segments.offsets)}, at::kLong), at::kInt);
  return segments;
}

at::Tensor with_element(at::Tensor values, int64_t index, float value) {
  values.view(-1).select(0, index).fill_(value);
  return values;
}

const char* suffix(Values values) {
  if (values == Values::ordinary) return "";
  return values == Values::extreme ? " extreme" : " non-finite";
}

}  // namespace upcast::kernels::checks
