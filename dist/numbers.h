// Job::all_gather for lists of numbers.
#pragma once

#include <cstring>
#include <vector>

#include "dist/job.h"

namespace upcast::dist {

// Collective. The lists may differ in length.
template <typename Number>
std::vector<std::vector<Number>> all_gather_numbers(Job& job, const std::vector<Number>& mine) {
  std::vector<std::vector<Number>> all;
  for (const std::string& bytes :
       job.all_gather({reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(Number)})) {
    std::vector<Number>& list = all.emplace_back(bytes.size() / sizeof(Number));
    if (!list.empty()) std::memcpy(list.data(), bytes.data(), bytes.size());
  }
  return all;
}

}  // namespace upcast::dist
