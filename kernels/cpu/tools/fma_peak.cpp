// Prints the multiply-add peak of this CPU as JSON: the yardstick of the benchmarks.
#include "kernels/cpu/tools/fma_peak.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <charconv>
#include <string_view>

namespace {

std::string peak(at::ScalarType dtype) {
  const std::optional<double> gflops = upcast::kernels::cpu::measure_peak_gflops(dtype);
  return gflops ? fmt::format("{:.1f}", *gflops) : "null";
}

bool set_threads(std::string_view text) {
  int threads = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), threads);
  if (error != std::errc() || end != text.data() + text.size() || threads < 1) return false;
  at::set_num_threads(threads);
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 2 || (argc == 2 && !set_threads(argv[1]))) {
    fmt::print(stderr, "usage: fma_peak [THREADS]\n");
    return 2;
  }
  fmt::print("{{\"threads\": {}, \"simd\": \"{}\", \"fp32_gflops\": {}, \"bf16_gflops\": {}}}\n",
             at::get_num_threads(), upcast::kernels::cpu::simd_name(), peak(at::kFloat), peak(at::kBFloat16));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fma_peak: %s\n", error.what());
  return 1;
}
