// Runs one run's batches on all the ranks: deals and packs their examples, and has the walker walk them.
#pragma once

#include "src/data/token_store.h"
#include "src/engine/walker.h"

namespace upcast {

class Engine {
 public:
  // For all the adapter sets of the walker's model.
  explicit Engine(Walker& walker);
  // For a member of a sweep. `own` is its model by itself, whose sets are those of the walker's from
  // `first_set` on.
  Engine(Walker& walker, const Model& own, size_t first_set);

  // Queues the copies to the device, and does not wait for them. With `completions`, which has an example for
  // each of `examples`, it packs TokenStore::mismatched().
  PackedBatch pack(const TokenStore& store, std::span<const int64_t> examples,
                   std::span<const int64_t> completions = {}) const;

  // Collective. As WalkRequest and Walker::run() say.
  WalkResult run(std::span<const Task> tasks, const Walk& walk, const std::function<void()>& meanwhile = {});

  Walker& walker() const { return walker_; }
  const Platform& platform() const { return walker_.platform; }
  const std::vector<const AdapterSet*>& sets() const { return sets_; }  // but for the reference
  const AdapterSet* reference() const { return reference_; }            // may be null
  int64_t gathered_bytes() const { return gathered_bytes_; }            // its shares of all its walks

  // Asked once per call of run(), for WalkResult. Either may be empty.
  std::function<bool()> should_stop;
  std::function<bool()> should_save;
  // If set, it has a request carried out, in place of a walk of its own. A walk with a probe is never shared.
  std::function<void(WalkRequest&)> share_walk;

 private:
  Walker& walker_;
  Packer packer_;
  std::vector<const AdapterSet*> sets_;
  const AdapterSet* reference_ = nullptr;
  int64_t gathered_bytes_ = 0;
};

}  // namespace upcast
