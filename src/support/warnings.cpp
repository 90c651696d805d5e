#include "src/support/warnings.h"

#include <map>
#include <mutex>
#include <utility>

namespace upcast {
namespace {

constexpr size_t kMostKept = 50'000;

std::mutex mutex;
std::vector<std::pair<std::string, std::string>> kept;  // a label and a text
std::map<std::string, size_t> taken;                    // by label: how many of `kept` it has seen

}  // namespace

void keep_warning(std::string_view label, std::string_view text) {
  const std::lock_guard lock(mutex);
  if (kept.size() < kMostKept) kept.emplace_back(label, text);
}

std::vector<std::string> take_warnings(const std::string& label) {
  const std::lock_guard lock(mutex);
  std::vector<std::string> texts;
  for (size_t& next = taken[label]; next < kept.size(); ++next) {
    if (kept[next].first.empty() || kept[next].first == label) texts.push_back(kept[next].second);
  }
  return texts;
}

}  // namespace upcast
