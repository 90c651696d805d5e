#include "dist/gather_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace upcast::dist {

bool GatherCache::is_gathered(int unit) const {
  if (unit < 0 || unit >= std::ssize(units_))
    throw std::out_of_range(fmt::format("acquire: there is no unit {} among {}", unit, units_.size()));
  return units_[unit].placement == UnitPlacement::gathered;
}

std::optional<int> GatherCache::area_holding(std::optional<int> unit) const {
  for (int area = 0; unit && area < kAreas; ++area) {
    if (holds_[area] == unit) return area;
  }
  return std::nullopt;
}

GatherCache::Step GatherCache::acquire(int unit, std::optional<int> next) {
  Step step;
  const auto gather = [&](int wanted, int area) {
    if (area_holding(wanted)) return;
    holds_[area] = wanted;
    gathered_bytes_ += units_[wanted].bytes;
    step.gathers.push_back({wanted, area});
  };
  const bool prefetches = next && is_gathered(*next);
  if (is_gathered(unit)) {
    const std::optional<int> of_next = area_holding(next);
    step.area = lent_ = area_holding(unit).value_or(of_next ? 1 - *of_next : other_area());
    gather(unit, *lent_);
  }
  if (prefetches) gather(*next, other_area());
  return step;
}

std::optional<int> GatherCache::evict_lent() {
  if (lent_) holds_[*lent_].reset();
  return lent_;
}

HeldBytes held_bytes(std::span<const PlacedUnit> units, int ranks) {
  HeldBytes bytes;
  for (const PlacedUnit& unit : units) {
    const int64_t stride = held_part(unit, 0, ranks).stride;
    bytes.held += stride;
    if (unit.placement == UnitPlacement::gathered)
      bytes.areas = std::max(bytes.areas, GatherCache::kAreas * stride * ranks);
  }
  return bytes;
}

int64_t bytes_to_gather(std::vector<PlacedUnit> units, std::vector<int> order) {
  order.erase(std::unique(order.begin(), order.end()), order.end());
  GatherCache cache(std::move(units));
  for (size_t i = 0; i < order.size(); ++i)
    cache.acquire(order[i], i + 1 < order.size() ? std::optional(order[i + 1]) : std::nullopt);
  return cache.gathered_bytes();
}

}  // namespace upcast::dist
