#include "src/model/layers/expert_exchange.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "dist/communicator.h"
#include "src/model/layers/exchange_plan.h"
#include "src/pass/transfer.h"
#include "src/support/fiber.h"

namespace upcast {
namespace {

struct Record {
  std::vector<Wave> waves;  // with their tensors on the device
  at::Tensor rows;          // those of the only wave, sorted, if the bank needs its input
};

std::vector<Wave> agree_on_waves(const ExpertGroup& group, const at::Tensor& ends, int64_t chosen) {
  const at::Tensor all = at::empty({group.share.size, ends.numel()}, ends.options());
  group.ranks->all_gather(all, ends)->wait();
  const at::Tensor on_host = to_host(all);
  group.ranks->synchronize();
  std::vector<Wave> waves = plan_waves(on_host, group.share, group.tokens * chosen);
  for (Wave& wave : waves) {
    wave.places = to_device(group.device, wave.places);
    wave.ends = to_device(group.device, wave.ends);
  }
  return waves;
}

// The transfers of one wave, for one forward or backward pass. One that `overlaps` calls
// StagePass::meanwhile.
class Trip {
 public:
  // `transfers` counts them.
  Trip(const StagePass& pass, const Wave& wave, int& transfers)
      : pass_(pass), wave_(wave), order_{.places = wave.places}, transfers_(transfers) {}

  // Sends `rows`, and returns those for this rank's experts, sorted by expert.
  at::Tensor out(const at::Tensor& rows, int64_t spare, bool overlaps = false) const {
    const at::Tensor arrived = rows.new_empty({wave_.rows(), rows.size(1)});
    transfer(arrived, wave_.incoming, own_part(rows), wave_.outgoing, overlaps);
    return wave_.rows() == 0 ? arrived : pass_.kernels->dispatch(arrived, order_, spare);
  }

  // The way back: each of `results` goes to its row's place in its sender's `target`.
  void back(const at::Tensor& results, const at::Tensor& target, bool overlaps = false) const {
    const at::Tensor leaving =
        wave_.rows() == 0 ? results : pass_.kernels->combine(results, order_, /*weighted=*/false, {});
    transfer(own_part(target), wave_.outgoing, leaving, wave_.incoming, overlaps);
  }

  // For the experts' work. Only a probe asks which example a row is from, and then the senders say.
  StagePass at_experts() const {
    if (!pass_.probe) return pass_;
    const at::Tensor own =
        to_device(pass_.experts->device, pass_.tokens ? pass_.rows.examples : at::empty({0}, at::kLong));
    const at::Tensor arrived = own.new_empty({wave_.rows()});
    transfer(arrived, wave_.incoming, own_part(own), wave_.outgoing, /*overlaps=*/false);
    const at::Tensor sorted = arrived.index_select(0, wave_.places.flatten().argsort());
    return pass_.with_rows({sorted, sorted.cpu()});
  }

 private:
  at::Tensor own_part(const at::Tensor& rows) const { return wave_.sends ? rows : rows.narrow(0, 0, 0); }

  void transfer(const at::Tensor& incoming, dist::RowCounts incoming_rows, const at::Tensor& outgoing,
                dist::RowCounts outgoing_rows, bool overlaps) const {
    const auto pending = pass_.experts->ranks->all_to_all(incoming, incoming_rows, outgoing, outgoing_rows);
    if (overlaps && pass_.meanwhile) (*pass_.meanwhile)();
    Fiber::pause();
    pending->wait();
    ++transfers_;
  }

  const StagePass& pass_;
  const Wave& wave_;
  kernels::Routing order_;
  int& transfers_;
};

// Calls run(trip, wave) for each. Other groups may need fewer waves, and the watchdog and a probe compare
// ranks across groups, so for them it is always one trip out and back.
template <class Run>
void for_each_wave(const StagePass& pass, const std::vector<Wave>& waves, const Run& run) {
  int transfers = 0;
  if (pass.probe) pass.probe->next_exchange();
  for (const Wave& wave : waves) run(Trip(pass, wave, transfers), wave);
  if (pass.probe) pass.probe->next_exchange();
  pass.experts->job->discount_collectives(transfers - 2);
}

}  // namespace

at::Tensor ExpertExchange::forward(const StagePass& pass, const at::Tensor& rows,
                                   const at::Tensor& ends) const {
  Record record{agree_on_waves(*pass.experts, ends, chosen_)};
  const bool keeps = record.waves.size() == 1;
  at::Tensor outputs = rows.new_empty(rows.sizes());
  for_each_wave(pass, record.waves, [&](const Trip& trip, const Wave& wave) {
    const at::Tensor own =
        trip.out(rows, bank_.input_spare(pass), /*overlaps=*/&wave == &record.waves.front());
    StagePass here = trip.at_experts();
    if (!keeps) here.tape = nullptr;
    if (here.tape && bank_.needs_input(pass)) record.rows = own;
    trip.back(wave.rows() == 0 ? own : bank_.forward(here, own, wave.ends), outputs);
  });
  pass.save(std::move(record));
  return outputs;
}

at::Tensor ExpertExchange::backward(const StagePass& pass, const at::Tensor& d_outputs,
                                    const std::function<at::Tensor()>& rows) const {
  auto saved = pass.restore<Record>();
  const bool was_kept = saved.waves.size() == 1;
  const at::Tensor again = was_kept ? at::Tensor() : rows();
  at::Tensor d_rows = d_outputs.new_empty(d_outputs.sizes());
  for_each_wave(pass, saved.waves, [&](const Trip& trip, const Wave& wave) {
    StagePass here = trip.at_experts();
    Tape own_tape;
    if (!was_kept) {
      here.tape = &own_tape;
      saved.rows = trip.out(again, bank_.input_spare(pass));
      if (wave.rows() > 0) bank_.forward(here, saved.rows, wave.ends);
    }
    at::Tensor gradient = trip.out(d_outputs, bank_.output_spare(pass));
    if (wave.rows() > 0) gradient = bank_.backward(here, gradient, wave.ends, [&] { return saved.rows; });
    saved.rows.reset();
    trip.back(gradient, d_rows, /*overlaps=*/&wave == &saved.waves.back());
  });
  return d_rows;
}

at::Tensor ExpertExchange::no_rows(const StagePass& pass) const {
  return at::empty({0, bank_.row_width()}, at::TensorOptions(pass.experts->device).dtype(pass.dtype()));
}

void ExpertExchange::serve_forward(const StagePass& pass) const {
  forward(pass, no_rows(pass),
          at::zeros({bank_.count()}, at::TensorOptions(pass.experts->device).dtype(at::kInt)));
}

void ExpertExchange::serve_backward(const StagePass& pass) const {
  backward(pass, no_rows(pass), [&] { return no_rows(pass); });
}

// A wave's rows exist twice on their way in, and twice on their way out.
Footprint ExpertExchange::footprint(const StagePass& pass) const {
  const Footprint own = bank_.footprint(pass);
  const int64_t row = pass.bytes(bank_.row_width());
  const int64_t input = bank_.needs_input(pass) ? row + pass.bytes(bank_.input_spare(pass)) : 0;
  return {.kept = ExpertGroup::kHeadroom * (own.kept + input + static_cast<int64_t>(sizeof(int32_t))),
          .temporary = ExpertGroup::kHeadroom * own.temporary + 3 * row};
}

}  // namespace upcast
