// What the ranks' watchdogs send each other.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

namespace upcast::dist {

// The state of a rank together with all those below it in the watchdogs' tree.
struct Digest {
  uint64_t progress = 0;  // the sum of counters that only rise, so it changes whenever one does
  uint64_t started = 0;   // the most collectives that any has started
  bool waiting = false;   // any is in a collective whose wait is limited
  bool long_work = false;

  void add(const Digest& other) {
    progress += other.progress;
    started = std::max(started, other.started);
    waiting |= other.waiting;
    long_work |= other.long_work;
  }
};

// The header of every message: its kind, and the state of its sender. A text follows it.
struct Pulse {
  enum class Kind : int32_t {
    beat,       // from a parent, the text is rank 0's activity
    goodbye,    // the last beat
    failure,    // to rank 0: `value` is the exit status, and the text the error
    death,      // to rank 0: `value` is the rank, and the text its activity
    silence,    // likewise
    roll_call,  // from rank 0: `value` numbers it
    answer,     // to rank 0, with that number
    end,        // `value` is the exit status
  };

  Kind kind = Kind::beat;
  int32_t value = 0;
  Digest own;
  Digest subtree;
  uint64_t finished = 0;  // collectives of both kinds, as in Digest::started
  std::array<char, 160> activity{"starting"};
};

struct Message {
  int from;
  Pulse pulse;
  std::string text;
};

}  // namespace upcast::dist
