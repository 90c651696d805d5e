// Work that ranks do alone, and whose result or error all of them then share. Since an error is thrown on
// every rank, a caller may catch it and go on to further collectives. `work` itself must not be collective.
#pragma once

#include <functional>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "dist/job.h"

namespace upcast::dist {

// A std::bad_alloc with a message.
class BadAlloc : public std::bad_alloc {
 public:
  explicit BadAlloc(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // whose copy cannot throw
};

// Collective. Returns what `work` returned on each rank: every rank gets every result, so keep them short.
// If it threw on any, all throw the lowest such rank's error.
// The errors of src/support/error.h, std::bad_alloc and LibTorch's keep their type, and so their exit
// status; any other becomes a SystemError. The message of a fault of the machine gains the prefix
// "rank R on HOST (ACTIVITY): ", unless all ranks failed alike.
std::vector<std::string> together(Job& job, const std::function<std::string()>& work);

// The same, for work that only rank 0 does. Its result is broadcast.
std::string on_rank_zero(Job& job, const std::function<std::string()>& work);
// The same under a Job::LongWork, for work that may outlast the job's timeout.
std::string on_rank_zero(Job& job, std::string_view activity, const std::function<std::string()>& work);

// Collective. Returns what each rank passed on rank 0, and nothing on the others.
std::vector<std::string> gather_on_rank_zero(Job& job, std::string_view mine);

// Collective: what rank 0 sees, where hosts may see a shared file system differently.
bool rank_zero_finds(Job& job, const std::function<bool()>& question);

// Collective. Throws InputError, naming a rank that differs, unless all that give a value give rank 0's.
void require_agreement(Job& job, std::string_view what, const std::optional<std::string>& mine);

}  // namespace upcast::dist
