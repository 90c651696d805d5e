#include "dist/routes.h"

#include <algorithm>

namespace upcast::dist {

std::vector<int> RankTree::children(int rank) const {
  std::vector<int> ranks;
  for (int child = rank * fan_out + 1; child <= (rank + 1) * fan_out && child < size; ++child)
    ranks.push_back(child);
  return ranks;
}

std::vector<std::vector<Hop>> all_gather_rounds(int member, int size) {
  constexpr int kRadix = 4;
  std::vector<std::vector<Hop>> rounds;
  for (int held = 1; held < size; held *= kRadix) {
    std::vector<Hop>& round = rounds.emplace_back();
    for (int distance = held; distance < std::min(held * kRadix, size); distance += held) {
      round.push_back({.to = (member + size - distance) % size,
                       .from = (member + distance) % size,
                       .parts = std::min(held, size - distance)});
    }
  }
  return rounds;
}

}  // namespace upcast::dist
