#include "src/model/probe.h"

#include <cmath>

namespace upcast {

void Probe::check(const std::string& name, TensorKind kind, const at::Tensor& tensor, const Rows& rows) {
  constexpr size_t kRemembered = 4;
  if (finding_ || tensor.numel() == 0) return;

  const auto [low, high] = tensor.aminmax();
  const auto largest = high.maximum(low.neg()).item<double>();
  if (std::isfinite(largest)) {
    if (kind == TensorKind::base_weight) return;
    recent_.emplace_back(name, largest);
    if (recent_.size() > kRemembered) recent_.pop_front();
    return;
  }

  finding_ = {.tensor = name,
              .kind = kind,
              .is_nan = std::isnan(largest),
              .visit = visit_,
              .before = {recent_.begin(), recent_.end()}};
  if (rows.size() > 0) {
    const auto row =
        tensor.reshape({rows.size(), -1}).isfinite().all(1).to(at::kInt).argmin().item<int64_t>();
    finding_->example = rows.examples[row].item<int64_t>();
  }
}

}  // namespace upcast
