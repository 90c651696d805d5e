// Lets small micro-batches of different adapter sets share their frozen products. Each runs as a fiber, and
// pauses at a product. Those that wait for the same weights then get one GEMM, in which each one's LoRA is
// extra depth for its own rows.
#pragma once

#include <functional>
#include <span>

#include "kernels/kernels.h"

namespace upcast {

class SharedProducts {
 public:
  SharedProducts(const kernels::Kernels& backend, kernels::Context& context);
  SharedProducts(const SharedProducts&) = delete;
  SharedProducts& operator=(const SharedProducts&) = delete;

  // For passes inside run(), without spare columns. What their forward keeps is for their backward alone.
  const kernels::Kernels& kernels() const { return lent_; }
  void run(std::span<const std::function<void()>> lanes);

 private:
  struct Product;
  static SharedProducts& of(kernels::Context& context);
  void multiply(std::span<Product* const> alike) const;
  void multiply_waiting();

  const kernels::Kernels& backend_;
  kernels::Context& context_;
  kernels::Kernels composed_;  // whose linears are made of products that pause
  kernels::Kernels lent_;      // the same, but for experts, which stay the backend's
  std::vector<Product*> waiting_;
};

}  // namespace upcast
