// Whether a run worked, in the words that both its report and its last lines use.
#pragma once

#include <string>

#include "src/report/reported_run.h"

namespace upcast {

// All of its text is plain, and may be the user's.
struct Verdict {
  enum class Tone { good, caution, bad, unknown };
  Tone tone = Tone::unknown;
  std::string headline;
  std::string explanation;  // sentences, as are the next two. Each may be empty
  std::string error;
  std::string advice;  // it leads up to `command`, if there is one
  std::string command;
};

template <>
inline constexpr auto kWords<Verdict::Tone> = std::array{"good", "caution", "bad", "unknown"};

// `is_merged`: there is a merge of the result, so whatever kept the run from writing one is past.
Verdict judge(const ReportedRun& run, bool is_merged = false);

// "0.6931", "3.2e+12".
std::string loss_number(double loss);

// By how much `after` differs from `before`, without a sign: "4.2%", "37%".
std::string change_text(double before, double after);

}  // namespace upcast
