// What the fma_peak program reports.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>

#include "kernels/cpu/simd.h"

namespace upcast::kernels::cpu {

// The instruction set in use, or "none" where cpu_kernels() is the reference for lack of one.
inline const char* simd_name() {
  return supported_simd().empty() ? "none" : simd().name;
}

// Measures how many GFLOP/s of multiply-adds all of LibTorch's threads reach on registers alone, in half a
// second. Unset if the CPU has no such instruction for the dtype, which is fp32 or bf16.
inline std::optional<double> measure_peak_gflops(at::ScalarType dtype) {
  const bool pairs = dtype == at::kBFloat16;
  if (supported_simd().empty() || (pairs && !simd().pairs)) return std::nullopt;
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kTrial{50};
  // The best trial is the one that other programs disturbed least.
  double best = 0;
  for (int trial = 0; trial < 10; ++trial) {
    std::atomic<double> operations = 0;
    const Clock::time_point start = Clock::now();
    at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t, int64_t) {
      while (Clock::now() - start < kTrial) operations += simd().saturate(20'000, pairs);
    });
    best =
        std::max(best, operations / std::chrono::duration<double, std::nano>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace upcast::kernels::cpu
