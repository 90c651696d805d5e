#include "dist/host.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <set>

namespace upcast::dist {
namespace {

namespace fs = std::filesystem;

std::optional<int64_t> leading_integer(std::string_view text) {
  int64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return std::nullopt;
  return value;
}

// Empty if the file is missing.
std::string first_line(const fs::path& file) {
  std::ifstream in(file);
  std::string line;
  std::getline(in, line);
  return line;
}

// The value of the first "name: value" line.
std::string field(const fs::path& file, std::string_view name) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    const size_t value = line.find_first_not_of(" \t:", name.size());
    if (line.starts_with(name) && value != std::string::npos) return line.substr(value);
  }
  return {};
}

int64_t kibibytes_field(const fs::path& file, std::string_view name) {
  const auto value = leading_integer(field(file, name));
  if (!value)
    throw std::runtime_error(fmt::format("{} has no {} line. Is /proc mounted?", file.string(), name));
  return *value * 1024;
}

}  // namespace

std::optional<int64_t> environment_integer(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? std::nullopt : leading_integer(text);
}

bool environment_flag(const char* name) {
  return environment_integer(name).value_or(0) != 0;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name[0] == '\0' ? "localhost" : name.data();
}

int64_t peak_resident_bytes() {
  // getrusage's figure would include that of the process which forked this one.
  return kibibytes_field("/proc/self/status", "VmHWM");
}

CpuMask cpu_mask(pid_t process) {
  std::array<cpu_set_t, 8> sets{};  // 8192 CPUs, the most that Linux is built for
  CpuMask mask;
  if (sched_getaffinity(process, sizeof sets, sets.data()) != 0) return mask;
  for (size_t cpu = 0; cpu < 8 * sizeof sets; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets.data()) == 0) continue;
    mask.resize(cpu, '0');
    mask.push_back('1');
  }
  return mask;
}

double share_of_cpus(const CpuMask& mine, std::span<const CpuMask> all) {
  double share = 0;
  for (size_t cpu = 0; cpu < mine.size(); ++cpu) {
    const auto holds = [cpu](const CpuMask& mask) { return cpu < mask.size() && mask[cpu] == '1'; };
    if (holds(mine)) share += 1.0 / static_cast<double>(std::ranges::count_if(all, holds));
  }
  return share;
}

std::string Host::cpu_name() const {
  const std::string name = field(root_ / "proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

// The folders of this process's group and of all above it, in version 1 and version 2. A container sees its
// own group at the top of the mount, and the deeper folders do not exist there.
std::vector<fs::path> Host::control_groups(std::string_view controller) const {
  std::vector<fs::path> folders;
  std::ifstream in(root_ / "proc/self/cgroup");
  for (std::string id, names, path;
       std::getline(in, id, ':') && std::getline(in, names, ':') && std::getline(in, path);) {
    const bool listed = fmt::format(",{},", names).find(fmt::format(",{},", controller)) != std::string::npos;
    if (!names.empty() && !listed) continue;
    folders.push_back(root_ / "sys/fs/cgroup" / names);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int64_t Host::memory_bytes() const {
  // Not the memory that is free now: settings chosen from this figure should repeat when a run resumes.
  int64_t bytes = kibibytes_field(root_ / "proc/meminfo", "MemTotal");
  for (const fs::path& group : control_groups("memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      bytes = std::min(bytes, leading_integer(first_line(group / file)).value_or(bytes));
    }
  }
  return bytes;
}

double Host::cpu_quota() const {
  double cpus = std::numeric_limits<double>::infinity();
  for (const fs::path& group : control_groups("cpu")) {
    std::string pair = first_line(group / "cpu.max");
    if (pair.empty())
      pair = first_line(group / "cpu.cfs_quota_us") + " " + first_line(group / "cpu.cfs_period_us");
    const int64_t quota = leading_integer(pair).value_or(0);
    const int64_t period = leading_integer(std::string_view(pair).substr(pair.find(' ') + 1)).value_or(0);
    if (quota > 0 && period > 0)
      cpus = std::min(cpus, static_cast<double>(quota) / static_cast<double>(period));
  }
  return cpus;
}

bool Host::is_one_core(const CpuMask& mask) const {
  std::set<std::string> cores;
  for (size_t cpu = 0; cpu < mask.size(); ++cpu) {
    if (mask[cpu] != '1') continue;
    const std::string siblings =
        first_line(root_ / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    cores.insert(siblings.empty() ? std::to_string(cpu) : siblings);
  }
  return cores.size() == 1;
}

bool Host::has_gpu() const {
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "dev", missing)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("nvidia") && leading_integer(std::string_view(name).substr(6))) return true;
  }
  // The device files appear only when a GPU is first used.
  return fs::directory_iterator(root_ / "proc/driver/nvidia/gpus", missing) != fs::directory_iterator();
}

}  // namespace upcast::dist
