#include "kernels/context.h"

#include <fmt/format.h>

#include <array>

namespace upcast::kernels {
namespace {

struct Wording {
  const char* name;
  const char* instead;
};

constexpr std::array<Wording, Context::Shortcuts().size()> kWordings{{
    {"cuDNN attention", "the next fastest attention"},
    {"Flash attention", "the next fastest attention"},
    {"Memory-efficient attention", "the next fastest attention"},
    {"Tensor-core attention", "attention on the CUDA cores"},
    {"The tensor-core recurrence", "the recurrence on the CUDA cores"},
    {"LibTorch's grouped product", "Upcast's own grouped product"},
    {"The tensor-core grouped product", "the grouped product on the CUDA cores"},
    {"The block-scaled fp8 product", "the row-scaled one, which rounds the weights again,"},
    {"The row-scaled fp8 product", "a bf16 product of the same rounded values"},
}};

}  // namespace

bool Context::takes(Shortcut shortcut) {
  const auto index = static_cast<size_t>(shortcut);
  if (refused_[index] || withheld[index]) return false;
  taken.set(index);
  return true;
}

void Context::refuse(Shortcut shortcut, const std::string& why) {
  const auto index = static_cast<size_t>(shortcut);
  if (refused_[index]) return;
  refused_.set(index);
  taken.reset(index);
  const Wording& wording = kWordings.at(index);
  if (on_refusal) {
    on_refusal(fmt::format("{} cannot be used on this GPU, so {} takes over. The reason: {}", wording.name,
                           wording.instead, why));
  }
}

}  // namespace upcast::kernels
