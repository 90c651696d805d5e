#include "dist/sharded_buffers.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "dist/host.h"

namespace upcast::dist {
namespace {

at::Tensor allocate(int64_t bytes, at::Device device) {
  return at::empty({bytes}, at::TensorOptions(at::kByte).device(device));
}

at::Tensor load_part(int unit, Shard shard, at::Device device, const ShardedBuffers::Reader& read) {
  const at::Tensor part = allocate(shard.stride, device);
  if (shard.bytes > 0) read(unit, shard.offset, part.narrow(0, 0, shard.bytes));
  if (shard.bytes < shard.stride) part.slice(0, shard.bytes).zero_();
  return part;
}

}  // namespace

void ShardedBuffers::Area::settle() {
  if (pending) std::exchange(pending, nullptr)->wait();
}

ShardedBuffers::ShardedBuffers(Communicator& group, at::Device device, std::vector<PlacedUnit> units,
                               const Reader& read)
    : group_(group), cache_(std::move(units)), poison_(environment_flag("UPCAST_POISON_BUFFERS")) {
  for (int unit = 0; unit < std::ssize(cache_.units()); ++unit) {
    const Shard shard = held_part(cache_.units()[unit], group.rank(), group.size());
    parts_.push_back(load_part(unit, shard, device, read));
  }
  const int64_t area_bytes = held_bytes(cache_.units(), group.size()).areas / GatherCache::kAreas;
  for (Area& area : areas_) area.bytes = allocate(area_bytes, device);
}

at::Tensor ShardedBuffers::acquire(int unit, std::optional<int> next) {
  if (poison_) {
    if (const std::optional<int> released = cache_.evict_lent()) areas_[*released].bytes.fill_(0xFF);
  }
  const GatherCache::Step step = cache_.acquire(unit, next);
  // A collective starts after the work queued before it, which includes the area's last reader.
  for (const GatherCache::Gather& gather : step.gathers) {
    Area& area = areas_[gather.area];
    const at::Tensor& part = parts_[gather.unit];
    area.settle();
    area.pending = group_.all_gather(area.bytes.narrow(0, 0, part.numel() * group_.size()), part);
  }
  if (step.area) areas_[*step.area].settle();
  return (step.area ? areas_[*step.area].bytes : parts_[unit]).narrow(0, 0, cache_.units()[unit].bytes);
}

int64_t ShardedBuffers::allocated_bytes() const {
  int64_t bytes = 0;
  for (const at::Tensor& part : parts_) bytes += part.numel();
  for (const Area& area : areas_) bytes += area.bytes.numel();
  return bytes;
}

}  // namespace upcast::dist
