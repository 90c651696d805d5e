// What some models put around one of several parallel branches: sigmoid(gate x) * norm(branch(gain * x)).
#pragma once

#include <functional>

#include "src/model/layers/branch.h"

namespace upcast {

// Each part may be absent.
struct FrameSpec {
  std::string input_gain;  // a norm module, for branches whose sublayer normalises once for them all
  std::optional<NormSpec> output_norm;
  std::string output_gate;  // a Linear module with one output
};

std::unique_ptr<Branch> framed(Builder& builder, const FrameSpec& spec, std::unique_ptr<Branch> branch);

// `x` in fp32 and without spare columns, for a small Linear that runs beside another on the same rows.
at::Tensor own_fp32_rows(const at::Tensor& x);

}  // namespace upcast
