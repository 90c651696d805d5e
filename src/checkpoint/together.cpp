#include "src/checkpoint/together.h"

#include "src/support/error.h"

namespace upcast {

std::vector<std::string> together(dist::Job& job, const std::function<std::string()>& work) {
  constexpr char kDone = 'd';
  constexpr char kBadInput = 'i';
  constexpr char kStopped = 's';
  constexpr char kFailed = 'f';
  std::string outcome;
  try {
    outcome = kDone + work();
  } catch (const InputError& error) {
    outcome = kBadInput + std::string(error.what());
  } catch (const StoppedError& error) {
    outcome = kStopped + std::string(error.what());
  } catch (const std::exception& error) {
    outcome = kFailed + std::string(error.what());
  }
  std::vector<std::string> outcomes = job.all_gather(outcome);
  for (std::string& text : outcomes) {
    const char kind = text.front();
    text.erase(0, 1);
    if (kind == kBadInput) throw InputError("{}", text);
    if (kind == kStopped) throw StoppedError("{}", text);
    if (kind == kFailed) throw SystemError("{}", text);
  }
  return outcomes;
}

std::string on_rank_zero(dist::Job& job, const std::function<std::string()>& work) {
  return together(job, [&] { return job.rank() == 0 ? work() : ""; }).front();
}

bool rank_zero_finds(dist::Job& job, const std::function<bool()>& question) {
  return on_rank_zero(job, [&] { return question() ? "yes" : "no"; }) == "yes";
}

}  // namespace upcast
