#include "src/objective/parts.h"

#include <ATen/ops/segment_reduce.h>

#include "src/pass/transfer.h"

namespace upcast {

Parts::Parts(const MicroBatch& batch, at::Device device) {
  std::vector<int64_t> ends = {0};
  std::vector<int64_t> owners;
  for (const PackedExample& example : batch.examples) {
    for (const int64_t rows : example.rows) {
      owners.insert(owners.end(), rows, std::ssize(ends) - 1);
      ends.push_back(std::ssize(owners));
    }
  }
  offsets = to_device(device, ends);
  of_row = to_device(device, owners);
}

at::Tensor Parts::sums(const at::Tensor& rows) const {
  return at::segment_reduce(rows.flatten().to(at::kDouble), "sum", {}, {}, offsets, /*axis=*/0,
                            /*unsafe=*/true, /*initial=*/0)
      .view({-1, kCount})
      .t();
}

void write_notes(const MicroBatch& batch, const at::Tensor& values, const at::Tensor& notes) {
  std::vector<int64_t> places(batch.examples.size());
  std::ranges::transform(batch.examples, places.begin(), &PackedExample::place);
  const at::Tensor rows = values.reshape({std::ssize(places), -1}).narrow(1, 0, notes.size(1));
  notes.index_copy_(0, to_device(notes.device(), places), rows.to(at::kFloat));
}

}  // namespace upcast
