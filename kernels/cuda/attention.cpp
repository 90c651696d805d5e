// Chooses a route for attention, and brings the operands into the form that all routes take.
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "kernels/cuda/attention_args.h"
#include "kernels/cuda/attention_routes.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/scaling_args.h"
#include "kernels/reference/reference.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

// Fastest first. The last is the reference's loop over examples, for heads of more than 256 values that no
// library takes.
enum class Route { cudnn, flash, efficient, tensor_cores, plain_cores, chunked };

Route choose(Context& context, const Qkv& inputs, const AttentionSpec& spec) {
  if (suits_cudnn(inputs, spec) && context.takes(Shortcut::cudnn_attention)) return Route::cudnn;
  if (suits_flash(inputs, spec) && context.takes(Shortcut::flash_attention)) return Route::flash;
  if (suits_efficient(inputs, spec) && context.takes(Shortcut::efficient_attention)) return Route::efficient;
  if (suits_tiles(inputs, spec, Cores::tensor) && context.takes(Shortcut::tensor_core_attention)) {
    return Route::tensor_cores;
  }
  return suits_tiles(inputs, spec, Cores::plain) ? Route::plain_cores : Route::chunked;
}

// A power of two per example, for values that must pass through fp16 whatever their size.
struct Scaling {
  at::Tensor largest;  // fp32 [examples]. Undefined: none
  at::Tensor second;   // another, for a product of two scaled tensors
  float headroom = 1;  // 1 puts the largest magnitude just below 2^15
  bool undo = false;
};

// Backward keeps P * (d_out . v) in fp16, and sums it over keys and queries. With both factors
// below 4 it has room for that.
constexpr float kBackwardHeadroom = 0x1p-13F;

PackedRows packed(const at::Tensor& values, const Segments& segments) {
  return {.values = rows(values),
          .stride = values.stride(0),
          .rows = values.size(0),
          .cols = values.size(1) * values.size(2),
          .offsets = static_cast<const int32_t*>(address(segments.device_offsets, at::kInt)),
          .examples = static_cast<int>(example_count(segments))};
}

// Undefined unless the operands are fp16.
at::Tensor largest_per_example(const at::Tensor& values, const Segments& segments,
                               const AttentionSpec& spec) {
  if (spec.operand_dtype != at::kHalf) return {};
  at::Tensor largest = at::zeros({example_count(segments)}, values.options().dtype(at::kFloat));
  launch(ExampleMaxArgs{.source = packed(values, segments), .largest = floats(largest)});
  return largest;
}

void convert(const at::Tensor& out, const at::Tensor& values, const Segments& segments,
             const Scaling& scaling) {
  launch(ConvertRowsArgs{.source = packed(values, segments),
                         .out = rows(out),
                         .out_stride = out.stride(0),
                         .largest = {floats(scaling.largest), floats(scaling.second)},
                         .headroom = scaling.headroom,
                         .undo = scaling.undo});
}

bool needs_conversion(const at::Tensor& values, at::ScalarType dtype, const Scaling& scaling) {
  return values.scalar_type() != dtype || scaling.largest.defined();
}

at::Tensor converted(const at::Tensor& values, at::ScalarType dtype, const Segments& segments,
                     const Scaling& scaling) {
  at::Tensor out = at::empty(values.sizes(), values.options().dtype(dtype));
  convert(out, values, segments, scaling);
  return out;
}

// Gives a route its operands: the tensors themselves, where they will do.
struct Operands {
  const AttentionSpec& spec;
  Route route;

  at::Tensor of(const at::Tensor& values, const Segments& segments, const Scaling& scaling = {}) const {
    const bool misaligned = route != Route::plain_cores && !has_aligned_rows(values);
    if (!misaligned && !needs_conversion(values, spec.operand_dtype, scaling)) return values;
    return converted(values, spec.operand_dtype, segments, scaling);
  }

  Qkv of(const Qkv& inputs, const Scaling& of_v) const {
    return {of(inputs.q, *spec.queries), of(inputs.k, *spec.keys), of(inputs.v, *spec.keys, of_v)};
  }
};

// What a route saves is followed by these. The context may have changed its mind by the time of backward, so
// the route is among them, as a number on the host.
enum SavedLast { kRoute = 1, kLargestValue };

AttentionResult with_route(AttentionResult result, Route route, const at::Tensor& largest_v) {
  result.saved.push_back(largest_v);
  result.saved.push_back(at::scalar_tensor(static_cast<int>(route), at::kInt));
  return result;
}

const at::Tensor& saved_last(const AttentionResult& result, SavedLast which) {
  return result.saved.at(result.saved.size() - which);
}

Cores cores_of(Route route) {
  return route == Route::tensor_cores ? Cores::tensor : Cores::plain;
}

std::optional<AttentionResult> forward_by(Route route, Context& context, const Qkv& in,
                                          const AttentionSpec& spec) {
  if (route == Route::cudnn) return cudnn_forward(context, in, spec);
  if (route == Route::flash) return flash_forward(in, spec);
  if (route == Route::efficient) return efficient_forward(in, spec);
  return tiled_forward(in, spec, cores_of(route));
}

// The log-sum-exps that a route has saved, as [tokens, heads].
at::Tensor log_sums_of(Route route, const AttentionResult& result) {
  return route == Route::flash ? result.saved.front().t() : result.saved.front();
}

void add_sinks(Route route, AttentionResult& result, const at::Tensor& sinks) {
  const at::Tensor before = result.saved.front().contiguous();
  result.saved.front() = at::empty(before.sizes(), before.options());
  const at::Tensor after = log_sums_of(route, result);
  const at::Tensor& out = result.out;
  TORCH_CHECK(after.sizes() == out.sizes().slice(0, 2) && sinks.numel() == out.size(1),
              "Cannot add sinks of ", sinks.sizes(), " to log-sum-exps of ", after.sizes(), ".");
  launch(SinkArgs{.out = {rows(out), out.stride(0)},
                  .sinks = floats(sinks),
                  .log_sums = floats(before),
                  .new_log_sums = floats(result.saved.front()),
                  .token_stride = after.stride(0),
                  .head_stride = after.stride(1),
                  .tokens = out.size(0),
                  .heads = static_cast<int>(out.size(1)),
                  .head_dim = static_cast<int>(out.size(2))});
}

// cuDNN and our own kernels save the same, and flash its transpose, so the others
// can finish what cuDNN began.
Qkv backward_by(Route route, Context& context, const BiasGradient& d_bias, const at::Tensor& d_out,
                const Qkv& in, AttentionResult result, const AttentionSpec& spec) {
  if (route == Route::cudnn) {
    if (context.takes(Shortcut::cudnn_attention)) {
      if (std::optional<Qkv> gradients = cudnn_backward(context, d_out, in, result, spec)) return *gradients;
    }
    if (suits_flash(in, spec) && context.takes(Shortcut::flash_attention)) {
      route = Route::flash;
      result.saved = as_saved_by_flash(result.saved.front());
    } else {
      route = Route::tensor_cores;
    }
  }
  if (route == Route::flash || route == Route::efficient) {
    result.out = result.out.contiguous();
    return (route == Route::flash ? flash_backward : efficient_backward)(d_out.contiguous(), in, result,
                                                                         spec);
  }
  if (route == Route::tensor_cores && !context.takes(Shortcut::tensor_core_attention))
    route = Route::plain_cores;
  return tiled_backward(d_bias, d_out, in, result, spec, cores_of(route));
}

}  // namespace

at::Tensor empty_output(const at::Tensor& like, at::ScalarType dtype, const AttentionSpec& spec,
                        int64_t extra_tokens) {
  const int64_t spare = spec.spare * static_cast<int64_t>(at::elementSize(dtype)) % 16 == 0 ? spec.spare : 0;
  return empty_rows(like.size(0) + extra_tokens, like.size(1) * like.size(2), spare,
                    like.options().dtype(dtype))
      .unflatten(1, like.sizes().slice(1));
}

AttentionResult attention_forward(Context& context, const Qkv& inputs, const AttentionSpec& spec) {
  const Route route = choose(context, inputs, spec);
  if (route == Route::chunked)
    return with_route(reference::attention_forward(context, inputs, spec), route, {});

  const at::ScalarType dtype = inputs.q.scalar_type();
  const at::Tensor largest_v = largest_per_example(inputs.v, *spec.keys, spec);
  const Qkv in = Operands{spec, route}.of(inputs, {.largest = largest_v});
  const Scaling undo{.largest = largest_v, .undo = true};
  const bool converts = needs_conversion(in.q, dtype, undo);
  AttentionSpec inner = spec;
  if (converts) inner.spare = 0;

  std::optional<AttentionResult> result = forward_by(route, context, in, inner);
  if (!result) return attention_forward(context, inputs, spec);  // refused, so it is not chosen again
  if (spec.sinks.defined()) add_sinks(route, *result, spec.sinks);
  if (converts) {
    const at::Tensor out = empty_output(inputs.q, dtype, spec);
    convert(out, result->out, *spec.queries, undo);
    result->out = out;
  }
  return with_route(std::move(*result), route, largest_v);
}

Qkv attention_backward(Context& context, const at::Tensor& d_bias, const at::Tensor& d_out, const Qkv& inputs,
                       const AttentionResult& result, const AttentionSpec& spec) {
  const auto route = static_cast<Route>(*saved_last(result, kRoute).const_data_ptr<int>());
  if (route == Route::chunked)
    return reference::attention_backward(context, d_bias, d_out, inputs, result, spec);

  const at::Tensor d_rows = d_out.reshape(inputs.q.sizes());
  if (spec.d_sinks.defined())
    reference::add_sink_gradients(spec, spec.sinks.sub(log_sums_of(route, result)).exp_(), d_rows,
                                  result.out);
  const at::Tensor largest_d = largest_per_example(d_rows, *spec.queries, spec);
  const at::Tensor& largest_v = saved_last(result, kLargestValue);
  const Scaling of_v{.largest = largest_v, .headroom = kBackwardHeadroom};
  const Scaling of_d{.largest = largest_d, .headroom = kBackwardHeadroom};
  const Operands operands{spec, route};
  const Qkv found = backward_by(route, context, {d_bias, largest_d, largest_v, kBackwardHeadroom},
                                operands.of(d_rows, *spec.queries, of_d), operands.of(inputs, of_v),
                                {operands.of(result.out, *spec.queries, of_v), result.saved}, spec);

  // The gradients of q and k are linear in both d_out and v; that of v only in d_out.
  const auto restored = [&](const at::Tensor& gradient, const Segments& segments, const at::Tensor& second) {
    const Scaling undo{.largest = largest_d, .second = second, .headroom = kBackwardHeadroom, .undo = true};
    const at::ScalarType dtype = inputs.q.scalar_type();
    return needs_conversion(gradient, dtype, undo) ? converted(gradient, dtype, segments, undo) : gradient;
  };
  return {restored(found.q, *spec.queries, largest_v), restored(found.k, *spec.keys, largest_v),
          restored(found.v, *spec.keys, {})};
}

}  // namespace upcast::kernels::cuda
