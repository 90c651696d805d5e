// A low-rank matrix that is taken out of a frozen weight as it is loaded, before it is rounded or quantised.
// PiSSA and LoftQ move that part of the weight into the adapter.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace upcast {

// scale * left * right, in the orientation of the weight's request. The factors are fp32.
struct WeightShift {
  at::Tensor left;
  at::Tensor right;
  double scale = 1;

  // Each gives a new fp32 matrix on the device of `values`. The sums are taken in fp64 and rounded once, so
  // that the order in which a device adds them all but never shows.
  at::Tensor subtracted_from(const at::Tensor& values) const;
  at::Tensor added_to(const at::Tensor& values) const;
};

using WeightShifts = std::map<std::string, WeightShift>;  // by WeightRequest::name

}  // namespace upcast
