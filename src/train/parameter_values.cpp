#include "src/train/parameter_values.h"

#include <fmt/ranges.h>

#include "dist/numbers.h"
#include "src/engine/replicas.h"
#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

dist::Mesh mesh_of(const Platform& platform, const Parameters& parameters) {
  return {platform.job,
          platform.device(),
          *platform.world,
          {platform.job.size(), /*shard_size=*/1, parameters.placement().experts.size}};
}

// For an all-to-all between all the experts on one member of a group, and each member's own.
struct ExpertCounts {
  std::vector<int64_t> of_whole;  // zeros but on that member
  std::vector<int64_t> of_own;

  // `holder` is a rank of the job. Groups that it is not in exchange nothing.
  ExpertCounts(const dist::Job& job, dist::Share share, int64_t experts, int holder)
      : of_whole(share.size), of_own(share.size) {
    if (holder / share.size != job.rank() / share.size) return;
    of_own[holder % share.size] = share.of(experts).size;
    for (int member = 0; holder == job.rank() && member < share.size; ++member)
      of_whole[member] = dist::Share{member, share.size}.of(experts).size;
  }

  at::Tensor own_part(const at::Tensor& own) const { return own.narrow(0, 0, std::ranges::max(of_own)); }
};

// Into the gradients of one replica. `wholes` are the divided parameters that this rank has read, by index.
void scatter_experts(const Platform& platform, dist::Mesh& mesh, const Parameters& parameters,
                     const std::map<size_t, at::Tensor>& wholes) {
  std::vector<size_t> own;
  own.reserve(wholes.size());
  for (const auto& entry : wholes) own.push_back(entry.first);
  std::map<size_t, int> holders;
  for (int rank = 0; const std::vector<size_t>& indices : dist::all_gather_numbers(platform.job, own)) {
    for (const size_t index : indices) holders[index] = rank;
    ++rank;
  }
  for (const auto& [index, holder] : holders) {
    const Parameter& parameter = parameters.all()[index];
    const ExpertCounts counts(platform.job, parameters.placement().experts, parameter.shape[0], holder);
    const at::Tensor whole = holder == platform.job.rank()
                                 ? wholes.at(index).to(platform.device(), at::kFloat).contiguous()
                                 : parameter.gradient.new_empty({0, parameter.shape[1], parameter.shape[2]});
    mesh.group(dist::Axis::expert)
        .all_to_all(counts.own_part(parameter.gradient), counts.of_own, whole, counts.of_whole)
        ->wait();
  }
}

}  // namespace

void set_parameters(const Platform& platform, const Parameters& parameters,
                    const std::function<at::Tensor(const Parameter&, size_t)>& values) {
  const dist::Job::LongWork patience(platform.job, "loading the adapter");
  const at::Tensor sums = parameters.gradients().zero_();
  std::map<size_t, at::Tensor> divided;
  for (size_t index = 0; index < parameters.all().size(); ++index) {
    const Parameter& parameter = parameters.all()[index];
    const at::Tensor mine = values(parameter, index);
    if (mine.defined() && parameter.is_divided) divided[index] = mine;
    if (mine.defined() && !parameter.is_divided) parameter.held_in(sums).view(parameter.shape).copy_(mine);
  }
  platform.job.barrier();
  dist::Mesh mesh = mesh_of(platform, parameters);
  if (parameters.is_divided()) scatter_experts(platform, mesh, parameters, divided);
  const auto places = parameters.places(0, parameters.size());
  for (const Parameters::Region region : {Parameters::kCommon, Parameters::kDivided}) {
    if (const std::optional<dist::Range>& place = places.at(region))
      replicas_of(mesh, region).all_reduce(sums.narrow(0, place->first, place->size))->wait();
  }
  parameters.values().copy_(sums);
  sums.zero_();
  parameters.refresh_working();
}

// Neighbours lie in the same files, so each rank takes those that start in its share of the bytes.
NamedTensors read_share(const dist::Job& job, const Checkpoint& checkpoint) {
  std::vector<const TensorInfo*> parameters;
  int64_t bytes = 0;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (!tensor.name.starts_with(kAdapterGroup) && !tensor.name.starts_with(kReferenceGroup) &&
        !tensor.name.starts_with(kShiftGroup))
      continue;
    parameters.push_back(&tensor);
    bytes += tensor.bytes();
  }
  const dist::Range own = dist::Share{job.rank(), job.size()}.of(bytes + 1);  // the last may be empty
  NamedTensors share;
  for (int64_t start = 0; const TensorInfo* tensor : parameters) {
    if (own.contains(start)) share[tensor->name] = checkpoint.read(tensor->name);
    start += tensor->bytes();
  }
  return share;
}

void set_parameters(const Platform& platform, const Parameters& parameters, const Checkpoint& checkpoint,
                    const NamedTensors& share, std::string_view group) {
  set_parameters(platform, parameters, [&](const Parameter& parameter, size_t) {
    const TensorInfo& stored = checkpoint.info(std::string(group) + parameter.name);
    if (stored.shape != parameter.shape) {
      throw InputError("{} has the shape [{}] in {}, and [{}] on this model", parameter.name,
                       fmt::join(stored.shape, ", "), checkpoint.location(),
                       fmt::join(parameter.shape, ", "));
    }
    const auto found = share.find(stored.name);
    return found == share.end() ? at::Tensor() : found->second;
  });
}

SavedTensor saved_replica(const dist::Job& job, const Parameters& parameters, size_t index, std::string name,
                          const at::Tensor& held, SavedTensor::Part part) {
  if (!parameters.all()[index].is_divided) return {std::move(name), held.view(part.shape)};
  const int group = parameters.placement().experts.size;
  const bool has_turn = static_cast<int>(index % (job.size() / group)) == job.rank() / group;
  return {std::move(name), has_turn ? held : held.narrow(0, 0, 0), std::move(part)};
}

std::vector<SavedTensor> saved_values(const dist::Job& job, const Parameters& parameters,
                                      std::string_view group) {
  std::vector<SavedTensor> tensors;
  for (const Parameter& parameter : parameters.all()) {
    tensors.push_back(saved_replica(job, parameters, tensors.size(), std::string(group) + parameter.name,
                                    parameter.held_in(parameters.values()),
                                    {parameter.shape, parameter.held.first}));
  }
  return tensors;
}

// Each expert is hashed alone, and those hashes are summed, so that no rank needs another's values.
std::string hash_parameters(dist::Job& job, const Parameters& parameters) {
  const dist::Share share = parameters.placement().experts;
  const at::Tensor values = parameters.values().cpu();
  Hasher hasher;
  uint64_t own = 0;
  for (const Parameter& parameter : parameters.all()) {
    if (!parameter.is_of_experts()) {
      hasher.add_bytes(tensor_bytes(values.narrow(0, parameter.place, parameter.padded_size())));
      continue;
    }
    const int64_t each = parameter.size() / parameter.shape[0];
    const dist::Range experts = share.of(parameter.shape[0]);
    for (int64_t expert = experts.first; expert < experts.end(); ++expert) {
      const at::Tensor its = parameter.held_in(values).narrow(0, expert * each - parameter.held.first, each);
      own += Hasher().add(parameter.name).add(expert).add_bytes(tensor_bytes(its)).digest();
    }
  }
  if (!parameters.has_experts()) return hasher.hex();

  const auto of_ranks = dist::all_gather_numbers<uint64_t>(job, {own});
  uint64_t sum = 0;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (rank < share.size) sum += of_ranks[rank].front();
    if (of_ranks[rank] == of_ranks[rank % share.size]) continue;
    throw SystemError(
        "the experts' adapters on rank {} differ from their replica on rank {}, which points to faulty "
        "hardware. "
        "Nothing was saved; run the command again to go on from the last checkpoint",
        rank, rank % share.size);
  }
  return hasher.add(static_cast<int64_t>(sum)).hex();
}

CollectedExperts::CollectedExperts(const Platform& platform, Parameters& parameters)
    : parameters_(parameters) {
  dist::Mesh mesh = mesh_of(platform, parameters);
  for (size_t index = 0; index < parameters.all().size(); ++index) {
    const Parameter& parameter = parameters.all()[index];
    if (!parameter.is_divided) continue;
    const ExpertCounts counts(platform.job, parameters.placement().experts, parameter.shape[0], /*holder=*/0);
    const at::Tensor whole = parameter.value.new_empty(
        {platform.job.rank() == 0 ? parameter.shape[0] : 0, parameter.shape[1], parameter.shape[2]});
    dist::Communicator& group = mesh.group(dist::Axis::expert);
    group.all_to_all(whole, counts.of_whole, counts.own_part(parameter.value), counts.of_own)->wait();
    group.synchronize();
    if (platform.job.rank() == 0) parameters.set_whole(index, whole.cpu());
  }
}

CollectedExperts::~CollectedExperts() {
  for (size_t index = 0; index < parameters_.all().size(); ++index) {
    if (parameters_.all()[index].is_divided) parameters_.set_whole(index, {});
  }
}

}  // namespace upcast
