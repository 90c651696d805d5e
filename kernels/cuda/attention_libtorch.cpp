// Attention through LibTorch's variable-length flash and memory-efficient
// kernels. docs/gpu.md lists their limits.
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "kernels/arithmetic.h"
#include "kernels/cuda/attention_routes.h"
#include "kernels/cuda/gpu.h"

namespace upcast::kernels::cuda {
namespace {

constexpr int64_t kMostExamples = 65535;  // the kernels put them along a short axis of the grid

// The memory-efficient backward gives every example an fp32 gradient of q as long as the longest one, in
// whole tiles. With one long example among many short ones, that is far more than the memory plan leaves.
bool efficient_scratch_fits(const at::Tensor& q, const Segments& queries) {
  constexpr int64_t kTile = 128;
  constexpr int64_t kSpareValues = int64_t{1} << 28;
  const int64_t padded = example_count(queries) * round_up(queries.longest, kTile);
  return (padded - q.size(0)) * q.size(1) * q.size(2) <= kSpareValues;
}

// Flash counts the keys before the query's own; -1 is all of them.
int64_t keys_before(const AttentionSpec& spec) {
  return window_of(spec).value_or(0) - 1;
}

int64_t keys_after(const AttentionSpec& spec) {
  return spec.causal ? 0 : -1;
}

// What both backwards take from their forward. Without dropout the generator's state is not read.
enum Saved { kLogSumExp, kSeed, kOffset };

// The memory-efficient kernel takes [1, tokens, heads, head_dim], with a key head for every query head.
Qkv ungrouped(const Qkv& in) {
  const auto repeat = [&](const at::Tensor& values) {
    const int64_t group = in.q.size(1) / values.size(1);
    if (group == 1) return values.unsqueeze(0);
    return values.unsqueeze(2).expand({-1, -1, group, -1}).contiguous().flatten(1, 2).unsqueeze(0);
  };
  return {in.q.unsqueeze(0), repeat(in.k), repeat(in.v)};
}

int64_t mask_type(const AttentionSpec& spec) {
  return spec.causal ? 1 : 0;  // CausalFromTopLeft, NoCustomMask
}

}  // namespace

bool suits_libraries(const Qkv& inputs, const AttentionSpec& spec) {
  // The kernels anchor a causal mask at different corners when the lengths differ.
  const bool uneven_causal =
      spec.causal && spec.queries != spec.keys && spec.queries->offsets != spec.keys->offsets;
  return spec.softcap == 0 && !spec.bias.defined() && !uneven_causal && inputs.q.size(2) % 8 == 0 &&
         inputs.q.size(0) > 0 && example_count(*spec.queries) <= kMostExamples;
}

// With single queries flash takes a path that is meant for decoding. Between 192 and 256 channels its
// backward needs more shared memory than some GPUs have.
bool suits_flash(const Qkv& inputs, const AttentionSpec& spec) {
  const int64_t head_dim = inputs.q.size(2);
  return suits_libraries(inputs, spec) && capability() >= 80 && spec.operand_dtype != at::kFloat &&
         spec.queries->longest > 1 && (head_dim <= 192 || head_dim == 256);
}

AttentionResult flash_forward(const Qkv& in, const AttentionSpec& spec) {
  auto [out, log_sum_exp, seed, offset, debug_mask] = at::_flash_attention_forward(
      in.q, in.k, in.v, spec.queries->device_offsets, spec.keys->device_offsets, spec.queries->longest,
      spec.keys->longest, /*dropout_p=*/0.0, spec.causal, /*return_debug_mask=*/false,
      std::optional<double>(spec.scale), std::optional(keys_before(spec)), std::optional(keys_after(spec)));
  return {.out = out.contiguous(), .saved = {log_sum_exp, seed, offset}};
}

Qkv flash_backward(const at::Tensor& d_out, const Qkv& in, const AttentionResult& result,
                   const AttentionSpec& spec) {
  const auto& [out, saved] = result;
  auto [q, k, v] = at::_flash_attention_backward(
      d_out, in.q, in.k, in.v, out, saved[kLogSumExp], spec.queries->device_offsets,
      spec.keys->device_offsets, spec.queries->longest, spec.keys->longest, /*dropout_p=*/0.0, spec.causal,
      saved[kSeed], saved[kOffset], spec.scale, keys_before(spec), keys_after(spec));
  return {q, k, v};
}

std::vector<at::Tensor> as_saved_by_flash(const at::Tensor& log_sums) {
  const auto state = log_sums.options().dtype(at::kUInt64);
  return {log_sums.t().contiguous(), at::empty({2}, state), at::empty({}, state)};
}

bool suits_efficient(const Qkv& inputs, const AttentionSpec& spec) {
  const int gpu = capability();
  const int64_t tokens = std::max(inputs.q.size(0), inputs.k.size(0));
  const int64_t stride = std::max(
      {inputs.q.size(1) * inputs.q.size(2), inputs.q.stride(0), inputs.k.stride(0), inputs.v.stride(0)});
  const bool has_kernel = gpu <= 121 && (gpu >= 80 || spec.operand_dtype != at::kBFloat16);
  return suits_libraries(inputs, spec) && has_kernel && tokens * stride <= INT32_MAX &&
         efficient_scratch_fits(inputs.q, *spec.queries);
}

AttentionResult efficient_forward(const Qkv& grouped, const AttentionSpec& spec) {
  const Qkv in = ungrouped(grouped);
  auto [out, log_sum_exp, seed, offset, longest_q, longest_k] = at::_efficient_attention_forward(
      in.q, in.k, in.v, /*bias=*/{}, spec.queries->device_offsets, spec.keys->device_offsets,
      spec.queries->longest, spec.keys->longest, /*dropout_p=*/0.0, mask_type(spec),
      /*compute_log_sumexp=*/true, spec.scale, /*seqlen_k=*/{}, window_of(spec));
  return {.out = out.squeeze(0), .saved = {log_sum_exp, seed, offset}};
}

Qkv efficient_backward(const at::Tensor& d_out, const Qkv& grouped, const AttentionResult& result,
                       const AttentionSpec& spec) {
  const auto& [out, saved] = result;
  const Qkv in = ungrouped(grouped);
  // Splitting the keys would add their shares of the query's gradient in an order that varies.
  auto [q, k, v, bias] = at::_efficient_attention_backward(
      d_out.unsqueeze(0), in.q, in.k, in.v, /*bias=*/{}, out.unsqueeze(0), spec.queries->device_offsets,
      spec.keys->device_offsets, spec.queries->longest, spec.keys->longest, saved[kLogSumExp],
      /*dropout_p=*/0.0, saved[kSeed], saved[kOffset], mask_type(spec), /*bias_requires_grad=*/false,
      spec.scale, /*num_splits_key=*/1, window_of(spec));
  const auto regroup = [&](const at::Tensor& gradient) {
    if (gradient.size(2) == grouped.k.size(1)) return gradient.squeeze(0);
    return gradient.squeeze(0).unflatten(1, {grouped.k.size(1), -1}).sum(2, /*keepdim=*/false, at::kFloat);
  };
  return {q.squeeze(0), regroup(k), regroup(v)};
}

}  // namespace upcast::kernels::cuda
