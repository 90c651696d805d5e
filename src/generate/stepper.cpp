#include "src/generate/stepper.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "src/model/readout/logits.h"
#include "src/pass/transfer.h"
#include "src/support/fiber.h"

namespace upcast {

struct Stepper::Lane {
  MicroBatch batch;
  Continuation continuation;
  Activations state;
};

Stepper::Stepper(Walker& walker, const AdapterSet& set, Caches caches, const kernels::Sampling& sampling)
    : platform_(walker.platform),
      model_(walker.model),
      base_(walker.base),
      spare_(walker.plan.spare),
      lanes_at_once_(walker.plan.lanes),
      experts_(expert_group(walker.platform, walker.mesh, walker.plan)),
      set_(set),
      caches_(std::move(caches)),
      sampling_(sampling),
      packer_(model_.spec(), platform_.device()),
      visits_(visits_of(model_, std::array{Task{.adapter = &set}})) {
  std::ranges::copy_if(visits_, std::back_inserter(decoder_visits_), [&](const Visit& visit) {
    return visit.kind == Visit::Kind::readout || !model_.stages()[visit.index].in_encoder;
  });
}

StagePass Stepper::pass_over(const UnitView& weights) {
  return {{.kernels = platform_.kernels,
           .context = &platform_.context,
           .device = platform_.device().type(),
           .compute = platform_.compute,
           .spare = spare_,
           .constants = &constants_},
          &set_,
          &weights};
}

// An empty lane stands for one that other ranks have, and serves it this rank's experts.
void Stepper::forward(const PlacedStage& stage, const StagePass& pass,
                      std::span<std::optional<Lane>> lanes) const {
  const auto run = [&](std::optional<Lane>& lane) {
    StagePass own = pass;
    own.experts = experts_ ? &*experts_ : nullptr;
    if (!lane && experts_) stage.serve_forward(own);
    if (!lane || (stage.in_encoder && !lane->continuation.starts())) return;
    own.batch = &lane->batch;
    own.tokens = stage.in_encoder ? &lane->batch.encoder : &lane->batch.decoder;
    own.rows = own.tokens->rows;
    own.continuation = stage.in_encoder ? nullptr : &lane->continuation;
    lane->state = stage.stage->forward(own, std::move(lane->state));
  };
  if (!experts_ || stage.experts.empty()) {
    std::ranges::for_each(lanes, run);
    return;
  }
  std::vector<std::function<void()>> bodies;
  for (std::optional<Lane>& lane : lanes) bodies.emplace_back([&] { run(lane); });
  run_in_turns(bodies, lanes_at_once_);
}

// Returns the logits of all the lanes' sequences, or nothing if there are none.
at::Tensor Stepper::walk(std::span<const Visit> visits, std::span<std::optional<Lane>> lanes) {
  std::optional<Logits> logits;
  for (auto visit = visits.begin(); visit != visits.end(); ++visit) {
    const bool reads_out = visit->kind == Visit::Kind::readout;
    const PlacedStage* stage = reads_out ? nullptr : &model_.stages()[visit->index];
    platform_.job.set_activity("generating, " + (stage ? stage->name : model_.spec().head));
    const UnitView weights = visit->unit < 0
                                 ? UnitView()
                                 : base_.acquire(visit->unit, next_unit({visit, visits.end()}, visit->unit));

    const StagePass pass = pass_over(weights);
    if (stage) {
      forward(*stage, pass, lanes);
    } else if (std::ranges::any_of(lanes, [](const auto& lane) { return lane.has_value(); })) {
      if (!logits) {
        std::vector<at::Tensor> rows;
        for (std::optional<Lane>& lane : lanes) {
          if (lane) rows.push_back(std::exchange(lane->state, {}).hidden);
        }
        logits.emplace(model_.tables(set_), model_.spec().logit_softcap, at::cat(rows));
      }
      logits->forward(pass, visit->index);
    }
    platform_.context.end_visit();
  }
  return logits ? logits->values() : at::Tensor();
}

std::vector<int64_t> Stepper::run(std::span<const Step> steps, std::span<const int64_t> keys) {
  const at::Device device = platform_.device();
  const auto any_has = [&](Group Step::* kind) {
    return std::ranges::any_of(steps, [&](const Step& step) { return !(step.*kind).views.empty(); });
  };
  std::vector<std::optional<Lane>> lanes;
  lanes.reserve(2);
  for (Group Step::* kind : {&Step::continuing, &Step::starting}) {
    if (!any_has(kind)) continue;
    std::optional<Lane>& lane = lanes.emplace_back();
    if (const Group& own = steps[platform_.job.rank()].*kind; !own.views.empty())
      lane.emplace(packer_.pack_sequences(own.views),
                   Continuation(caches_, own.cached, kind == &Step::starting, device));
  }
  const at::Tensor logits = walk(any_has(&Step::starting) ? visits_ : decoder_visits_, lanes);
  const at::Tensor tokens =
      logits.defined() ? to_host(platform_.kernels->choose_tokens(logits, to_device(device, keys), sampling_))
                       : at::Tensor();
  platform_.world->synchronize();
  if (!tokens.defined()) return {};
  return {tokens.const_data_ptr<int64_t>(), tokens.const_data_ptr<int64_t>() + tokens.numel()};
}

}  // namespace upcast
