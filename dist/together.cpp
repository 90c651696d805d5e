#include "dist/together.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <new>

#include "src/support/error.h"

namespace upcast::dist {
namespace {

// An outcome travels as one of these bytes, followed by the result or the error's message.
enum Kind : char { kDone, kInput, kNumerical, kStopped, kSystem, kBadAlloc, kTorch, kTorchOutOfMemory };

std::string outcome_of(const std::function<std::string()>& work) {
  const auto tagged = [](Kind kind, const std::string& text) { return static_cast<char>(kind) + text; };
  try {
    return tagged(kDone, work());
  } catch (const InputError& error) {
    return tagged(kInput, error.what());
  } catch (const NumericalError& error) {
    return tagged(kNumerical, error.what());
  } catch (const StoppedError& error) {
    return tagged(kStopped, error.what());
  } catch (const std::bad_alloc&) {
    return tagged(kBadAlloc, "an allocation failed");
  } catch (const c10::OutOfMemoryError& error) {
    return tagged(kTorchOutOfMemory, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    return tagged(kTorch, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return tagged(kSystem, error.what());
  }
}

// Collective. Throws the failure of `rank`. A fault of the machine says where it happened, unless it happened
// `everywhere`; bad input is the same whichever rank found it.
[[noreturn]] void throw_failure(Job& job, const std::string& outcome, int rank, bool everywhere) {
  const char kind = outcome.front();
  std::string message = outcome.substr(1);
  if (kind == kInput) throw InputError("{}", message);
  if (kind == kNumerical) throw NumericalError("{}", message);
  if (kind == kStopped) throw StoppedError("{}", message);
  if (!everywhere) message = fmt::format("{}: {}", job.all_gather(job.description())[rank], message);
  if (kind == kBadAlloc) throw BadAlloc(message);
  if (kind == kTorchOutOfMemory) throw c10::OutOfMemoryError(message);
  if (kind == kTorch) throw c10::Error(message);
  throw SystemError("{}", message);
}

}  // namespace

std::vector<std::string> together(Job& job, const std::function<std::string()>& work) {
  std::vector<std::string> outcomes = job.all_gather(outcome_of(work));
  for (int rank = 0; rank < job.size(); ++rank) {
    if (outcomes[rank].front() == kDone) continue;
    throw_failure(job, outcomes[rank], rank, std::ranges::count(outcomes, outcomes[rank]) == job.size());
  }
  for (std::string& outcome : outcomes) outcome.erase(0, 1);
  return outcomes;
}

std::string on_rank_zero(Job& job, const std::function<std::string()>& work) {
  const std::string outcome = job.broadcast(job.rank() == 0 ? outcome_of(work) : "");
  // A broadcast does not hold rank 0 back, and it must not run ahead of a rank that has failed.
  job.barrier();
  if (outcome.front() != kDone) throw_failure(job, outcome, 0, job.size() == 1);
  return outcome.substr(1);
}

std::string on_rank_zero(Job& job, std::string_view activity, const std::function<std::string()>& work) {
  const Job::LongWork patience(job, activity);
  return on_rank_zero(job, work);
}

bool rank_zero_finds(Job& job, const std::function<bool()>& question) {
  return on_rank_zero(job, [&] { return question() ? "yes" : "no"; }) == "yes";
}

void require_agreement(Job& job, std::string_view what, const std::optional<std::string>& mine) {
  const std::string own = mine.value_or("");
  const std::string first = job.broadcast(own);
  const std::string first_host = job.broadcast(job.host());
  together(job, [&] {
    if (own.empty() || own == first) return "";
    throw InputError(
        "rank {} on {} and rank 0 on {} do not have the same {}. Every host must see the same files, and "
        "every rank the same arguments",
        job.rank(), job.host(), first_host, what);
  });
}

}  // namespace upcast::dist
