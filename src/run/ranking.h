// Which of some runs is the best, among those that can be compared.
#pragma once

#include "src/run/standing.h"

namespace upcast {

struct Ranking {
  struct Place {
    size_t run = 0;  // an index into the runs
    bool is_best = false;
    std::string group;  // empty unless the runs fall into several groups, each with a best of its own
  };
  std::vector<Place> places;  // one for each run: each group from its best down, and then the other runs
  std::vector<std::string> notes;
  std::vector<std::string> verdicts;  // a sentence for each best, or one that says why there is none
};

// By evaluation loss, or by accuracy if that can compare more runs, or by training loss for want of
// evaluation data. A run that diverged or failed does not compete.
Ranking rank_runs(const std::vector<Standing>& runs);

std::string loss_text(double loss);
std::string accuracy_text(double accuracy);

}  // namespace upcast
