// What the operating system says about this process and its machine.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace upcast::dist {

// The integer that the variable begins with, if it does.
std::optional<int64_t> environment_integer(const char* name);
bool environment_flag(const char* name);

std::string host_name();
int64_t peak_resident_bytes();

// One character per CPU, '1' where the process may run. Process 0 is this one.
using CpuMask = std::string;
CpuMask cpu_mask(pid_t process);

// The CPUs of `mine`, each divided among the masks in `all` that hold it. `all` includes `mine`.
double share_of_cpus(const CpuMask& mine, std::span<const CpuMask> all);

// Reads /proc, /sys and /dev under a root, which tests replace.
class Host {
 public:
  explicit Host(std::filesystem::path root = "/") : root_(std::move(root)) {}

  std::string cpu_name() const;
  // The machine's memory, or the tightest limit of this process's control groups.
  int64_t memory_bytes() const;
  // The tightest quota of this process's control groups, in CPUs. Infinite without one.
  double cpu_quota() const;
  bool is_one_core(const CpuMask& mask) const;
  // Whether the kernel knows an NVIDIA GPU, usable or not.
  bool has_gpu() const;

 private:
  std::vector<std::filesystem::path> control_groups(std::string_view controller) const;

  std::filesystem::path root_;
};

}  // namespace upcast::dist
