#include "dist/host.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

namespace upcast::dist {
namespace {

namespace fs = std::filesystem;

class FakeHost : public testing::Test {
 protected:
  FakeHost() { write("proc/meminfo", "MemTotal:       8192 kB\nMemFree:  1 kB\n"); }
  ~FakeHost() override { fs::remove_all(root_); }

  void write(const fs::path& file, std::string_view text) const {
    fs::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  fs::path root_ = fs::temp_directory_path() / ("upcast-host-" + std::to_string(getpid()));
  Host host_{root_};
};

TEST_F(FakeHost, HasAllItsMemoryWithoutLimits) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  EXPECT_EQ(host_.memory_bytes(), 8192 * 1024);
  EXPECT_TRUE(std::isinf(host_.cpu_quota()));
}

TEST_F(FakeHost, ObeysALimitOnAnOuterGroup) {
  write("proc/self/cgroup", "0::/job/step/task\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/step/memory.max", "7000\n");
  write("sys/fs/cgroup/job/step/task/cpu.max", "250000 100000\n");
  EXPECT_EQ(host_.memory_bytes(), 5000);
  EXPECT_EQ(host_.cpu_quota(), 2.5);
}

TEST_F(FakeHost, ReadsVersionOneInsideAContainer) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(host_.memory_bytes(), 6000);
  EXPECT_EQ(host_.cpu_quota(), 3);
}

TEST_F(FakeHost, CountsSiblingThreadsAsOneCore) {
  write("sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0,2\n");
  write("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "1,3\n");
  write("sys/devices/system/cpu/cpu2/topology/thread_siblings_list", "0,2\n");
  EXPECT_TRUE(host_.is_one_core("101"));
  EXPECT_FALSE(host_.is_one_core("11"));
}

TEST_F(FakeHost, NeedsANumberedDeviceToHaveAGpu) {
  write("dev/nvidiactl", "");
  write("dev/nvidia-uvm", "");
  EXPECT_FALSE(host_.has_gpu());
  write("dev/nvidia3", "");
  EXPECT_TRUE(host_.has_gpu());
}

TEST(CpuShare, DividesEachCpuAmongTheRanksThatMayUseIt) {
  const std::vector<CpuMask> masks{"1111", "1111", "00001111", "000000111"};
  EXPECT_EQ(share_of_cpus(masks[0], masks), 2);
  EXPECT_EQ(share_of_cpus(masks[2], masks), 3);
  EXPECT_EQ(share_of_cpus(masks[3], masks), 2);
}

}  // namespace
}  // namespace upcast::dist
