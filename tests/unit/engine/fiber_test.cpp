#include "src/support/fiber.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace upcast {
namespace {

using Bodies = std::vector<std::function<void()>>;

std::function<void()> writing(std::string& log, const std::string& letters) {
  return [&log, letters] {
    for (const char letter : letters) {
      if (letter != letters.front()) Fiber::pause();
      log += letter;
    }
  };
}

TEST(Fibers, TakeTurnsAFewAtATime) {
  std::string log;
  run_in_turns(Bodies{writing(log, "abc"), writing(log, "A"), writing(log, "123")}, 2, [&] { log += ' '; });
  EXPECT_EQ(log, "aA b1 c2 3 ");
}

TEST(Fibers, PauseOnlyTheInnermost) {
  std::string log;
  const auto outer = [&] {
    run_in_turns(Bodies{writing(log, "ab"), writing(log, "AB")}, 2);
    writing(log, "cd")();
  };
  run_in_turns(Bodies{outer, writing(log, "12")}, 2);
  EXPECT_EQ(log, "aAbBc1d2");
}

TEST(Fibers, AnErrorInOneUnwindsTheOthers) {
  const auto held = std::make_shared<int>();
  bool went_on = false;
  const auto holding = [&] {
    const std::vector copies(1, held);
    try {
      Fiber::pause();
    } catch (const std::exception&) {
      ADD_FAILURE() << "the unwinding was caught";
    }
    went_on = true;
  };
  EXPECT_THROW(run_in_turns(Bodies{holding, [] { throw std::range_error(""); }, [&] { went_on = true; }}, 3),
               std::range_error);
  EXPECT_EQ(held.use_count(), 1);
  EXPECT_FALSE(went_on);
}

}  // namespace
}  // namespace upcast
