// The head and the loss, on the supervised tokens only and a chunk at a time: full logits never exist.
#pragma once

#include <optional>

#include "src/model/token_tables.h"

namespace upcast {

// One micro-batch's way through the head.
struct HeadState {
  at::Tensor input;  // [supervised tokens, width], in the activation dtype

  // Once every slice has been scored:
  at::Tensor loss;      // fp64: the sum over the tokens
  at::Tensor gradient;  // of `input`, and like it; only with a gradient scale
  at::Tensor correct;   // bool, for each token: whether its target has the largest logit; only without one

  // In between:
  kernels::HeadSums sums;
  at::Tensor top_logit;      // for `correct`: each token's largest so far,
  at::Tensor top_is_target;  // and whether that is its target's
};

class Head {
 public:
  Head(const ModelSpec& spec, const TokenTables& tables)
      : table_(&tables.head()), trained_(tables.trained_head()), softcap_(spec.logit_softcap) {}

  size_t slices() const { return table_->saved ? 1 : table_->slices.size(); }
  // Negative if the head is a trainable copy, and needs no frozen weights.
  int unit(size_t slice) const { return table_->saved ? -1 : table_->slices[slice].id.unit; }

  // Call it for each slice in turn. With `gradient_scale` it also finds the gradient of that multiple of the
  // loss, so the head has no backward of its own, and its slices are gathered once.
  void score(const StagePass& pass, size_t slice, std::optional<float> gradient_scale,
             HeadState& state) const;

  // How many tokens' logits exist at once.
  int64_t chunk_tokens(at::DeviceType device) const;
  int64_t slice_rows() const { return table_->saved ? table_->source.row_count : table_->slices[0].rows; }

 private:
  void score_frozen(const StagePass& pass, size_t slice, std::optional<float> scale, HeadState& state) const;
  void score_trained(const StagePass& pass, std::optional<float> scale, HeadState& state) const;
  at::Tensor softcap_slope(const at::Tensor& capped) const;

  const Table* table_;
  const Linear* trained_;
  float softcap_;
};

}  // namespace upcast
