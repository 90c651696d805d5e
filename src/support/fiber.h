// A function on a stack of its own, which can pause and be resumed, on the thread that resumes it. Work that
// takes turns in this way keeps one order of collectives and one CUDA stream, which threads would not.
#pragma once

#include <functional>
#include <memory>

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

}  // namespace upcast
