#include "tests/unit/cuda/simulator/simt.h"

#include <ucontext.h>

#include <array>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/arithmetic.h"
#include "tests/unit/cuda/simulator/pretend_gpu.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

// NOLINTBEGIN(bugprone-reserved-identifier): AddressSanitizer's interface.
extern "C" {
void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom, size_t* old_size);
void __asan_unpoison_memory_region(const volatile void* start, size_t size);

// New memory is filled with NaN in every floating-point format, so a value that no kernel wrote shows.
// LibTorch keeps its registries until exit, which is no leak.
const char* __asan_default_options() {
  return "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=268435456:detect_stack_use_after_return=0:"
         "malloc_context_size=0";
}
}
// NOLINTEND(bugprone-reserved-identifier)

namespace upcast::simt {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = size_t{128} << 10;

enum class State { ready, at_instruction, at_barrier, done };

// ucontext only starts a fiber. Its switch makes a system call, and a test switches many millions of times.
struct Context {
  std::array<void*, 5> registers{};  // for __builtin_setjmp
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  bool started = false;
  State state = State::done;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
};

std::array<Fiber, kMostThreads> fibers;
Context scheduler;
const std::function<void()>* running = nullptr;
int64_t launches = 0;
std::vector<uint4> dynamic_shared;
std::map<const void*, size_t> shared_bytes_of;

void fiber_main();

[[noreturn, gnu::noinline]] void jump(Context& to, bool is_new) {
  if (!is_new) __builtin_longjmp(to.registers.data(), 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = const_cast<void*>(to.stack), .ss_flags = 0, .ss_size = to.stack_bytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
  std::abort();
}

[[gnu::noinline]] void switch_to(Context& from, Context& to, bool is_new = false) {
  if (__builtin_setjmp(from.registers.data()) == 0) {
    __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
    jump(to, is_new);
  }
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void wait_as(State state) {
  Fiber& self = fibers.at(threadIdx.x);
  self.state = state;
  switch_to(self.context, scheduler);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  while (true) {
    (*running)();
    wait_as(State::done);
  }
}

void resume(unsigned thread) {
  Fiber& fiber = fibers.at(thread);
  threadIdx = {thread, 0, 0};
  const bool is_new = !fiber.started;
  if (is_new) {
    if (!fiber.stack) fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
    __asan_unpoison_memory_region(fiber.stack.get(), kStackBytes);
    fiber.context.stack = fiber.stack.get();
    fiber.context.stack_bytes = kStackBytes;
    fiber.started = true;
  }
  switch_to(scheduler, fiber.context, is_new);
}

// The waiting fibers are abandoned, and start afresh with the next launch.
[[noreturn]] void fail(const std::string& what) {
  for (Fiber& fiber : fibers) fiber.started = fiber.started && fiber.state == State::done;
  throw std::logic_error("In block " + std::to_string(blockIdx.x) + ", " + what);
}

unsigned in_turn(unsigned index, unsigned count) {
  return launches % 2 == 0 ? index : count - 1 - index;
}

// Until each of its lanes has finished or waits for the block.
void run_warp(unsigned warp) {
  const std::span lanes(&fibers.at(warp * kWarp), kWarp);
  while (true) {
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      const unsigned lane = in_turn(turn, kWarp);
      if (lanes[lane].state == State::ready) resume(warp * kWarp + lane);
    }
    const auto waiting = std::ranges::count(lanes, State::at_instruction, &Fiber::state);
    if (waiting == 0) return;
    if (waiting != kWarp) {
      fail("only " + std::to_string(waiting) + " lanes of a warp reached a shuffle or matrix instruction.");
    }
    Lanes operands;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (lanes[lane].instruction != lanes[0].instruction)
        fail("a warp's lanes are at different instructions.");
      operands[lane] = lanes[lane].operands;
      lanes[lane].state = State::ready;
    }
    try {
      lanes[0].instruction(operands);
    } catch (const std::logic_error& error) {
      fail(error.what());
    }
  }
}

struct Shuffle {
  unsigned mask;
  int distance;
  uint64_t given;
  uint64_t received;
};

void shuffle(const Lanes& lanes) {
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    auto& own = *static_cast<Shuffle*>(lanes[lane]);
    if (own.mask != 0xFFFFFFFFU)
      throw std::logic_error("a shuffle leaves lanes out, which is not simulated.");
    own.received = static_cast<Shuffle*>(lanes[(lane ^ own.distance) % kWarp])->given;
  }
}

void run_block() {
  const std::span threads(fibers.data(), blockDim.x);
  const unsigned warps = blockDim.x / kWarp;
  while (true) {
    for (Fiber& thread : threads) thread.state = State::ready;
    for (unsigned turn = 0; turn < warps; ++turn) run_warp(in_turn(turn, warps));
    const auto waiting = std::ranges::count(threads, State::at_barrier, &Fiber::state);
    if (waiting == 0) return;
    if (waiting != blockDim.x) fail("only " + std::to_string(waiting) + " threads reached a barrier.");
  }
}

}  // namespace

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel, size_t shared_bytes) {
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMostThreads) {
    return cudaErrorInvalidConfiguration;
  }
  if (grid.y * grid.z * block.y * block.z != 1 || block.x % kWarp != 0) {
    throw std::logic_error("Only one-dimensional grids of whole warps are simulated.");
  }
  ++launches;
  running = &kernel;
  gridDim = grid;
  blockDim = block;
  dynamic_shared = std::vector<uint4>(kernels::divide_up(shared_bytes, sizeof(uint4)));
  for (unsigned turn = 0; turn < grid.x; ++turn) {
    blockIdx = {in_turn(turn, grid.x), 0, 0};
    std::ranges::fill(dynamic_shared, uint4{~0U, ~0U, ~0U, ~0U});
    run_block();
  }
  running = nullptr;
  return cudaSuccess;
}

cudaError_t set_attribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const int gpu = pretend_gpu().capability;
  const int most_kib = gpu < 80 ? 64 : gpu == 80 ? 163 : gpu / 10 == 9 || gpu / 10 == 10 ? 227 : 99;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > most_kib << 10) {
    return cudaErrorInvalidValue;
  }
  shared_bytes_of[kernel] = value;
  return cudaSuccess;
}

size_t allowed_shared_bytes(const void* kernel) {
  const auto asked = shared_bytes_of.find(kernel);
  return asked == shared_bytes_of.end() ? size_t{48} << 10 : asked->second;
}

uint4* dynamic_shared_memory() {
  return dynamic_shared.data();
}

int64_t launch_count() {
  return launches;
}

void block_barrier() {
  wait_as(State::at_barrier);
}

uint64_t exchange(unsigned mask, uint64_t bits, int distance) {
  Shuffle own{.mask = mask, .distance = distance, .given = bits, .received = 0};
  with_whole_warp(shuffle, &own);
  return own.received;
}

void with_whole_warp(WarpInstruction instruction, void* operands) {
  Fiber& self = fibers.at(threadIdx.x);
  self.instruction = instruction;
  self.operands = operands;
  wait_as(State::at_instruction);
}

}  // namespace upcast::simt
