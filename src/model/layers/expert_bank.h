// The experts of a layer that this rank holds, on rows that are sorted by expert.
#pragma once

#include "src/model/layers/expert_linear.h"

namespace upcast {

class ExpertBank {
 public:
  ExpertBank(Builder& builder, const ExpertsSpec& spec);

  int64_t count() const { return count_; }          // in the whole layer
  int64_t row_width() const { return row_width_; }  // of the input and of the output

  // `ends` is as for ExpertLinear. `rows` may have input_spare() spare columns.
  at::Tensor forward(const StagePass& pass, const at::Tensor& rows, const at::Tensor& ends) const;
  // `d_outputs` may have output_spare(). `rows` gives the input again, and is called only if needs_input().
  at::Tensor backward(const StagePass& pass, const at::Tensor& d_outputs, const at::Tensor& ends,
                      const std::function<at::Tensor()>& rows) const;

  bool needs_input(const StagePass& pass) const { return up_.needs_input(pass); }
  int64_t input_spare(const StagePass& pass) const { return up_.spare(pass); }
  int64_t output_spare(const StagePass& pass) const { return down_.spare(pass); }
  // Per row. What it keeps excludes the input and the output.
  Footprint footprint(const StagePass& pass) const;

 private:
  at::Tensor activate(const StagePass& pass, const at::Tensor& wide) const;

  int64_t count_;
  int64_t row_width_;
  int64_t width_;
  kernels::Activation function_;
  bool gated_;
  ExpertLinear up_;
  ExpertLinear down_;
};

}  // namespace upcast
