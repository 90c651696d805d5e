// Makes the bytes that weights have in memory from those on disk.
#pragma once

#include <functional>
#include <span>

#include "src/base/layout.h"

namespace upcast {

// Any range can be asked for, and its bytes do not depend on how the ranges are cut. Scratch memory is a few
// MB, and one quantised matrix when loading quantises. A weight that must leave a scaled format is decoded
// whole. For one thread.
class WeightReader {
 public:
  // Gives the packed bytes of a weight that quantises(), on the host.
  using Quantiser = std::function<at::Tensor(const Weight& weight)>;

  // Without a `quantiser`, the host quantises.
  explicit WeightReader(const BaseSource& source, Quantiser quantiser = {})
      : source_(&source), quantiser_(std::move(quantiser)) {}

  // Whether any piece of the weight takes making all of it, and whether that is to quantise it.
  bool converts(const Weight& weight) const;
  bool quantises(const Weight& weight) const { return converts(weight) && weight.format.has_scales(); }

  // From byte `offset` of the weight on.
  void read(const Weight& weight, int64_t offset, std::span<std::byte> out);
  // From byte `offset` of the unit on. What lies between weights, and spare room, is zero.
  void read_unit(const BaseLayout& layout, int unit, int64_t offset, std::span<std::byte> out);
  // Whole, on the host.
  kernels::Matrix read_matrix(const Weight& weight);

 private:
  bool is_saved(const Weight& weight) const;
  void read_with_spare(const Weight& weight, int64_t offset, std::span<std::byte> out);
  void read_plain(const Weight& weight, int64_t offset, std::span<std::byte> out) const;
  void read_as_stored(const Weight& weight, int64_t offset, std::span<std::byte> out) const;
  kernels::Matrix convert(const Weight& weight) const;

  const BaseSource* source_;
  Quantiser quantiser_;
  // A matrix is quantised whole but may be asked for in pieces.
  std::string converted_key_;
  kernels::Matrix converted_;
};

}  // namespace upcast
