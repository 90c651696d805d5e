// A function on a stack of its own, which can pause and be resumed, on the thread that resumes it. Work that
// takes turns in this way keeps one order of collectives and one CUDA stream, which threads would not.
#pragma once

#include <functional>
#include <memory>
#include <span>

namespace upcast {

class Fiber {
 public:
  explicit Fiber(std::function<void()> body);  // which does not start yet
  ~Fiber();                                    // unwinds a body that has paused
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the body until it pauses or ends. What it throws is thrown here.
  void resume();
  bool has_ended() const;

  // Returns from the innermost resume(), or does nothing outside any. A thread has one list of the exceptions
  // in flight, so it must not be called from a catch block or a destructor.
  static void pause();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Runs each body as a fiber, starting them in order, and no more than `at_once` at a time. Those take turns
// until they have ended. `between` is called whenever each has had a turn, and may be empty.
void run_in_turns(std::span<const std::function<void()>> bodies, size_t at_once,
                  const std::function<void()>& between = {});

}  // namespace upcast
