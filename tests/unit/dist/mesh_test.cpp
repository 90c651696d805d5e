#include "dist/mesh.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <set>

#include "tests/unit/dist/ranks.h"

namespace upcast::dist {
namespace {

using testing::ElementsAre;

// Collective: the members' ranks in the job, as the communicator delivers them.
RankList members_of(Communicator& group) {
  const at::Tensor all = at::empty({group.size()}, at::TensorOptions(at::kInt).device(device));
  group.all_gather(all, at::tensor({job->rank()}, at::kInt).to(device))->wait();
  const at::Tensor on_host = all.cpu();
  return {on_host.data_ptr<int>(), on_host.data_ptr<int>() + group.size()};
}

TEST(MeshShape, HasConsecutiveShardsAndStridedReplicas) {
  const MeshShape shape(12, 4);
  EXPECT_THAT(shape.group(Axis::shard, 6), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(shape.group(Axis::replica, 6), ElementsAre(2, 6, 10));
  EXPECT_THROW(MeshShape(12, 5), std::invalid_argument);
  EXPECT_THROW(MeshShape(12, 0), std::invalid_argument);
}

TEST(MeshShape, CutsTheRanksAgainForExperts) {
  const MeshShape shape(12, 4, 6);
  EXPECT_THAT(shape.group(Axis::shard, 7), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(shape.group(Axis::expert, 7), ElementsAre(6, 7, 8, 9, 10, 11));
  EXPECT_THAT(shape.group(Axis::expert_replica, 7), ElementsAre(1, 7));
  EXPECT_THAT(shape.share(Axis::expert, 7), testing::FieldsAre(1, 6));
  EXPECT_THROW(MeshShape(12, 4, 5), std::invalid_argument);
}

TEST(MeshShape, PartitionsTheRanksAlongEachAxis) {
  constexpr int kRanks = 24;
  for (const int shard_size : {1, 2, 3, 8, 24}) {
    const MeshShape shape(kRanks, shard_size);
    for (const Axis axis : {Axis::shard, Axis::replica}) {
      std::set<RankList> distinct;
      for (int rank = 0; rank < kRanks; ++rank) {
        EXPECT_THAT(shape.group(axis, rank), testing::Contains(rank));
        distinct.insert(shape.group(axis, rank));
      }
      EXPECT_EQ(std::ssize(distinct) * shape.size(axis), kRanks);
    }
  }
}

TEST(Mesh, MakesEachGroupOnceAndReusesTheWorld) {
  const auto world = make_world(*job, device);
  for (int size = 1; size <= job->size(); ++size) {
    if (job->size() % size != 0) continue;
    Mesh mesh(*job, device, *world, {job->size(), size});
    for (const Axis axis : {Axis::shard, Axis::replica}) {
      Communicator& group = mesh.group(axis);
      EXPECT_EQ(&group, &mesh.group(axis));
      EXPECT_EQ(&group == world.get(), group.size() == job->size());
      EXPECT_EQ(members_of(group), mesh.shape().group(axis, job->rank()));
    }
  }
  EXPECT_THROW(Mesh(*job, device, *world, {job->size() + 1, 1}), std::invalid_argument);
}

TEST(Communicator, FormsGroupsOfUnequalSizes) {
  RankList members{job->rank()};
  const RankList ends{job->size() - 1, 0};
  if (job->size() > 1 && std::ranges::count(ends, job->rank()) > 0) members = ends;
  EXPECT_EQ(members_of(*make_communicator(*job, device, members)), members);
}

}  // namespace
}  // namespace upcast::dist
