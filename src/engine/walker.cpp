#include "src/engine/walker.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "dist/numbers.h"
#include "src/engine/tally.h"
#include "src/pass/transfer.h"

namespace upcast {
namespace {

// Every rank's report, read from the front.
class Reports {
 public:
  explicit Reports(std::vector<std::vector<double>> of_ranks) : of_ranks_(std::move(of_ranks)) {}

  std::vector<std::span<const double>> take(size_t count) {
    std::vector<std::span<const double>> parts;
    parts.reserve(of_ranks_.size());
    for (const std::vector<double>& report : of_ranks_)
      parts.push_back(std::span(report).subspan(read_, count));
    read_ += count;
    return parts;
  }
  double take_largest() {
    return std::ranges::max(take(1), {}, [](auto one) { return one.front(); }).front();
  }

 private:
  std::vector<std::vector<double>> of_ranks_;
  size_t read_ = 0;
};

void share_out(int64_t bytes, std::span<WalkRequest* const> requests) {
  std::vector<WalkRequest*> sharing(requests.begin(), requests.end());
  const auto is_update = [](const WalkRequest* request) { return request->walk.is_update; };
  if (std::ranges::any_of(sharing, is_update)) std::erase_if(sharing, std::not_fn(is_update));
  for (int index = 0; WalkRequest* request : sharing)
    request->result.gathered_bytes = dist::Share{index++, static_cast<int>(sharing.size())}.of(bytes).size;
}

FrozenBase load_base(const Platform& platform, dist::Mesh& mesh, const Model& model, const MemoryPlan& plan) {
  dist::Communicator& group = mesh.group(dist::Axis::shard);
  const dist::Share experts = mesh.shape().share(dist::Axis::expert, platform.job.rank());
  const dist::Job::LongWork patience(platform.job, "loading the base");
  return {layout_in_memory(model, experts, plan.spare, platform.compute), group, platform.device(),
          *platform.kernels};
}

}  // namespace

Walker::Walker(const Platform& platform, const Model& model, const MemoryPlan& plan)
    : platform(platform),
      model(model),
      plan(plan),
      mesh(platform.job, platform.device(), *platform.world,
           {platform.job.size(), plan.shard_size, plan.expert_size}),
      base(load_base(platform, mesh, model, plan)),
      driver_(platform, model, mesh, base, plan) {
  platform.keep_freed_memory();
  platform.job.barrier();
}

void Walker::run(std::span<WalkRequest* const> requests) {
  const Walk& walk = requests.front()->walk;
  std::vector<Task> tasks;
  for (const WalkRequest* request : requests) std::ranges::copy(request->tasks, std::back_inserter(tasks));

  // One tensor holds every task's figures, so that one copy brings them to the host.
  std::vector<int64_t> starts = {0};
  for (const Task& task : tasks) starts.push_back(starts.back() + Tally::figures_for(model, task));
  const at::Tensor figures =
      at::zeros({starts.back()}, at::TensorOptions(platform.device()).dtype(at::kDouble));
  std::deque<Tally> tallies;
  std::vector<TaskOutputs> outputs;
  outputs.reserve(tasks.size());
  for (size_t i = 0; i < tasks.size(); ++i)
    outputs.push_back(
        tallies.emplace_back(platform, mesh, model, tasks[i], figures.slice(0, starts[i], starts[i + 1]))
            .outputs());

  const int64_t gathered_before = base.gathered_bytes();
  driver_.run(tasks, outputs, walk);
  platform.job.set_activity(walk.activity + ", summing over the ranks");
  const Trace::Span span(walk.trace, "sum over the ranks");
  for (Tally& tally : tallies) tally.finish();
  for (const WalkRequest* request : requests) {
    if (request->meanwhile) request->meanwhile();
  }

  // Waiting through the communicator notices a failed collective, which a plain copy would wait on for ever.
  const at::Tensor on_host = to_host(figures);
  platform.world->synchronize();
  const auto figures_of = [&](size_t task) {
    return std::span(on_host.const_data_ptr<double>() + starts[task], starts[task + 1] - starts[task]);
  };
  std::vector<double> mine = {static_cast<double>(dist::peak_memory_bytes(platform.device()))};
  for (const WalkRequest* request : requests) {
    mine.push_back(request->should_stop && request->should_stop());
    mine.push_back(request->should_save && request->should_save());
  }
  for (size_t i = 0; i < tasks.size(); ++i)
    std::ranges::copy(tallies[i].rank_figures(figures_of(i)), std::back_inserter(mine));

  Reports reports(dist::all_gather_numbers(platform.job, mine));
  const auto peak_memory_bytes = static_cast<int64_t>(reports.take_largest());
  for (WalkRequest* request : requests) {
    request->result = {.stop_requested = reports.take_largest() != 0,
                       .save_requested = reports.take_largest() != 0,
                       .peak_memory_bytes = peak_memory_bytes};
  }
  for (size_t i = 0; WalkRequest* request : requests) {
    for (const size_t end = i + request->tasks.size(); i < end; ++i) {
      request->result.tasks.push_back(
          tallies[i].result(figures_of(i), reports.take(tallies[i].rank_figures(figures_of(i)).size())));
    }
  }
  share_out(base.gathered_bytes() - gathered_before, requests);
}

}  // namespace upcast
