#include "dist/mesh.h"

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace upcast::dist {

MeshShape::MeshShape(int ranks, int shard_size, int expert_size) : ranks_(ranks) {
  factorise(Axis::shard, shard_size, Axis::replica);
  factorise(Axis::expert, expert_size, Axis::expert_replica);
}

void MeshShape::factorise(Axis inner, int inner_size, Axis outer) {
  if (ranks_ < 1 || inner_size < 1 || ranks_ % inner_size != 0)
    throw std::invalid_argument(fmt::format("mesh: {} ranks cannot form groups of {}", ranks_, inner_size));
  axes_[inner] = {.size = inner_size, .stride = 1};
  axes_[outer] = {.size = ranks_ / inner_size, .stride = inner_size};
}

Share MeshShape::share(Axis axis, int rank) const {
  const auto [size, stride] = axes_.at(axis);
  return {rank / stride % size, size};
}

RankList MeshShape::group(Axis axis, int rank) const {
  const auto [size, stride] = axes_.at(axis);
  const int coordinate = share(axis, rank).rank;
  RankList members(size);
  for (int member = 0; member < size; ++member) members[member] = rank + (member - coordinate) * stride;
  return members;
}

Mesh::Mesh(Job& job, at::Device device, Communicator& world, MeshShape shape)
    : job_(job), device_(device), world_(world), shape_(std::move(shape)) {
  if (shape_.ranks() != job.size()) {
    throw std::invalid_argument(
        fmt::format("mesh: the shape has {} ranks, and the job {}", shape_.ranks(), job.size()));
  }
}

Communicator& Mesh::group(Axis axis) {
  if (shape_.size(axis) == job_.size()) return world_;
  std::unique_ptr<Communicator>& group = groups_[axis];
  if (!group) group = make_communicator(job_, device_, shape_.group(axis, job_.rank()));
  return *group;
}

}  // namespace upcast::dist
