#include "dist/sharded_buffers.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "dist/host.h"
#include "kernels/arithmetic.h"

namespace upcast::dist {
namespace {

constexpr int64_t kAlignment = 64;

at::Tensor allocate(int64_t bytes, at::Device device) {
  return at::empty({bytes}, at::TensorOptions(at::kByte).device(device));
}

at::Tensor load_part(int buffer, Shard shard, at::Device device, const ShardedBuffers::Reader& read) {
  const at::Tensor part = allocate(shard.stride, device);
  if (shard.bytes > 0) read(buffer, shard.offset, part.narrow(0, 0, shard.bytes));
  if (shard.bytes < shard.stride) part.slice(0, shard.bytes).zero_();
  return part;
}

struct Area {
  at::Tensor bytes;
  std::optional<int> holds;  // or will, once `pending` is done
  std::unique_ptr<Pending> pending;

  void settle() {
    if (pending) std::exchange(pending, nullptr)->wait();
  }
};

}  // namespace

Shard shard_of(int64_t buffer_bytes, int rank, int ranks) {
  const int64_t row = kAlignment * ranks;
  const int64_t stride = kernels::divide_up(buffer_bytes, row) * kAlignment;
  const int64_t offset = std::min(stride * rank, buffer_bytes);
  return {offset, std::min(stride, buffer_bytes - offset), stride};
}

struct ShardedBuffers::State {
  Communicator& group;
  std::vector<int64_t> sizes;
  bool poison;
  std::vector<at::Tensor> parts;
  std::array<Area, 2> areas;
  std::optional<int> lent;  // the area that the last acquire() returned
  int64_t resident_bytes = 0;
  int64_t gathered_bytes = 0;

  // A collective starts after the work queued before it, which includes the area's last reader.
  void gather(int buffer, Area& area) {
    if (area.holds == buffer) return;
    area.settle();
    area.holds = buffer;
    area.pending =
        group.all_gather(area.bytes.narrow(0, 0, parts[buffer].numel() * group.size()), parts[buffer]);
    gathered_bytes += sizes[buffer];
  }

  int area_for(int buffer, std::optional<int> next) const {
    for (const int index : {0, 1}) {
      if (areas[index].holds == buffer) return index;
    }
    for (const int index : {0, 1}) {
      if (next && areas[index].holds == next) return 1 - index;
    }
    return 1 - lent.value_or(1);
  }
};

ShardedBuffers::ShardedBuffers(Communicator& group, at::Device device, const std::vector<int64_t>& sizes,
                               const Reader& read)
    : state_(std::make_unique<State>(State{group, sizes, environment_flag("UPCAST_POISON_BUFFERS")})) {
  int64_t widest = 0;
  for (int buffer = 0; buffer < std::ssize(sizes); ++buffer) {
    const Shard shard = shard_of(sizes[buffer], group.rank(), group.size());
    state_->parts.push_back(load_part(buffer, shard, device, read));
    state_->resident_bytes += shard.stride;
    widest = std::max(widest, shard.stride);
  }
  if (group.size() == 1) return;
  for (Area& area : state_->areas) {
    area.bytes = allocate(widest * group.size(), device);
    state_->resident_bytes += area.bytes.numel();
  }
}

ShardedBuffers::~ShardedBuffers() = default;

at::Tensor ShardedBuffers::acquire(int buffer, std::optional<int> next) {
  State& state = *state_;
  for (const int index : {buffer, next.value_or(buffer)}) {
    if (index < 0 || index >= std::ssize(state.sizes)) {
      throw std::out_of_range(
          fmt::format("acquire: there is no buffer {} among {}", index, state.sizes.size()));
    }
  }
  if (state.group.size() == 1) return state.parts[buffer].narrow(0, 0, state.sizes[buffer]);

  if (state.poison && state.lent) {
    state.areas[*state.lent].bytes.fill_(0xFF);
    state.areas[*state.lent].holds.reset();
  }
  state.lent = state.area_for(buffer, next);
  Area& area = state.areas[*state.lent];
  state.gather(buffer, area);
  if (next && *next != buffer) state.gather(*next, state.areas[1 - *state.lent]);
  area.settle();
  return area.bytes.narrow(0, 0, state.sizes[buffer]);
}

int64_t ShardedBuffers::resident_bytes() const {
  return state_->resident_bytes;
}

int64_t ShardedBuffers::gathered_bytes() const {
  return state_->gathered_bytes;
}

}  // namespace upcast::dist
