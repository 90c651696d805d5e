#include "src/support/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <exception>
#include <list>
#include <new>
#include <utility>
#include <vector>

namespace upcast {
namespace {

// As a thread's. Only the pages that are used take memory.
constexpr size_t kStackBytes = size_t{8} << 20;
constexpr size_t kGuardBytes = size_t{64} << 10;

struct Unmap {
  void operator()(void* stack) const { munmap(stack, kStackBytes); }
};
using Stack = std::unique_ptr<void, Unmap>;

// Each visit of a walk may start several fibers, so their stacks are used again.
thread_local std::vector<Stack> unused_stacks;

Stack take_stack() {
  if (!unused_stacks.empty()) {
    Stack stack = std::move(unused_stacks.back());
    unused_stacks.pop_back();
    return stack;
  }
  void* const pages =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  Stack stack(pages);
  if (mprotect(pages, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  return stack;
}

// Not a std::exception, so that the body's own handlers let it pass.
struct Unwinding {};

}  // namespace

struct Fiber::State {
  static inline thread_local State* running = nullptr;

  std::function<void()> body;
  Stack stack = take_stack();
  ucontext_t own{};
  ucontext_t caller{};
  std::exception_ptr thrown;
  bool has_started = false;
  bool has_ended = false;
  bool unwinds = false;

  static void start() {
    State& state = *running;
    try {
      state.body();
    } catch (...) {
      state.thrown = std::current_exception();
    }
    state.has_ended = true;
  }

  void enter() {
    has_started = true;
    State* const outer = std::exchange(running, this);
    swapcontext(&caller, &own);
    running = outer;
  }
};

Fiber::Fiber(std::function<void()> body) : state_(std::make_unique<State>(std::move(body))) {
  getcontext(&state_->own);
  state_->own.uc_stack = {.ss_sp = state_->stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  state_->own.uc_link = &state_->caller;
  makecontext(&state_->own, State::start, 0);
}

Fiber::~Fiber() {
  state_->unwinds = true;
  if (state_->has_started && !state_->has_ended) state_->enter();
  unused_stacks.push_back(std::move(state_->stack));
}

void Fiber::resume() {
  if (!state_->has_ended) state_->enter();
  if (state_->thrown) std::rethrow_exception(std::exchange(state_->thrown, nullptr));
}

bool Fiber::has_ended() const {
  return state_->has_ended;
}

void Fiber::pause() {
  State* const state = State::running;
  if (state == nullptr) return;
  if (!state->unwinds) swapcontext(&state->own, &state->caller);
  if (state->unwinds) throw Unwinding{};
}

void run_in_turns(std::span<const std::function<void()>> bodies, size_t at_once,
                  const std::function<void()>& between) {
  std::list<Fiber> running;
  for (auto next = bodies.begin(); next != bodies.end() || !running.empty();) {
    while (next != bodies.end() && running.size() < at_once) running.emplace_back(*next++);
    for (Fiber& fiber : running) fiber.resume();
    running.remove_if(std::mem_fn(&Fiber::has_ended));
    if (between) between();
  }
}

}  // namespace upcast
