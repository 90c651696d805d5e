#include "src/model/layers/exchange_plan.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "src/model/expert_group.h"

namespace upcast {
namespace {

class Counts {
 public:
  Counts(const at::Tensor& ends, int ranks)
      : ends_(ends.const_data_ptr<int32_t>()), experts_(ends.size(1)), ranks_(ranks) {}

  dist::Range experts_of(int rank) const { return dist::Share{rank, ranks_}.of(experts_); }
  int64_t rows(int sender, dist::Range experts) const {
    return before(sender, experts.end()) - before(sender, experts.first);
  }
  int64_t between(int sender, int receiver) const { return rows(sender, experts_of(receiver)); }
  int64_t sent(int sender) const { return before(sender, experts_); }

 private:
  int64_t before(int sender, int64_t expert) const {
    return expert == 0 ? 0 : ends_[sender * experts_ + expert - 1];
  }

  const int32_t* ends_;
  int64_t experts_;
  int ranks_;
};

Wave wave_of(const Counts& counts, dist::Share share, dist::Range senders) {
  Wave wave{.sends = senders.contains(share.rank)};
  for (int other = 0; other < share.size; ++other) {
    wave.outgoing.push_back(wave.sends ? counts.between(share.rank, other) : 0);
    wave.incoming.push_back(senders.contains(other) ? counts.between(other, share.rank) : 0);
  }
  std::vector<int64_t> next(share.size);  // each sender's next row, as they arrive
  std::exclusive_scan(wave.incoming.begin(), wave.incoming.end(), next.begin(), int64_t{0});

  const dist::Range own = counts.experts_of(share.rank);
  wave.places = at::empty({next.back() + wave.incoming.back(), 1}, at::kInt);
  wave.ends = at::empty({own.size}, at::kInt);
  auto* const places = wave.places.data_ptr<int32_t>();
  int32_t place = 0;
  for (int64_t expert = own.first; expert < own.end(); ++expert) {
    for (auto sender = static_cast<int>(senders.first); sender < senders.end(); ++sender) {
      for (int64_t left = counts.rows(sender, {expert, 1}); left > 0; --left)
        places[next[sender]++] = place++;
    }
    wave.ends.data_ptr<int32_t>()[expert - own.first] = place;
  }
  return wave;
}

}  // namespace

std::vector<Wave> plan_waves(const at::Tensor& ends, dist::Share share, int64_t usual_rows) {
  const Counts counts(ends, share.size);
  for (int sender = 0; sender < share.size; ++sender) usual_rows = std::max(usual_rows, counts.sent(sender));

  std::vector<Wave> waves;
  for (int sender = 0; sender < share.size;) {
    const int first = sender;
    for (std::vector<int64_t> received(share.size); sender < share.size; ++sender) {
      for (int receiver = 0; receiver < share.size; ++receiver)
        received[receiver] += counts.between(sender, receiver);
      if (std::ranges::max(received) > ExpertGroup::kHeadroom * usual_rows) break;
    }
    waves.push_back(wave_of(counts, share, {first, sender - first}));
  }
  return waves;
}

}  // namespace upcast
