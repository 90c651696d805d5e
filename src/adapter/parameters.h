// Everything that trains, in flat buffers. Every rank holds them whole, unless the ranks divide the experts
// among them: then each holds the parameters of its own experts, in a second region of the buffers.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "dist/placement.h"

namespace upcast {

// Fills a zeroed fp32 host tensor with a parameter's starting values.
using Initialiser = std::function<void(const at::Tensor& values, const at::Generator& random)>;

// Uniform within +-1 / sqrt(the last dimension), as torch.nn.Linear is initialised.
void uniform_by_fan_in(const at::Tensor& values, const at::Generator& random);
Initialiser normal_with(double deviation);

// A parameter's layout in PEFT's file, where that differs from its shape here.
enum class FileLayout {
  same,
  growing,            // the same, but a file may hold only the first rows: the vocabulary has grown since
  expert_a,           // [experts, r, in] here, [experts * r, in] there
  expert_b,           // [experts, out, r] here, [out, r * experts] there
  expert_weights,     // [experts, out, in], here and there
  expert_transposed,  // [experts, out, in] here, [experts, in, out] there
};

struct Parameter {
  std::string name;  // its key in PEFT's file, after "base_model.model."
  std::vector<int64_t> shape;
  Initialiser initialise;  // empty: zeros
  bool decays = true;
  FileLayout layout = FileLayout::same;
  bool may_be_absent = false;  // if an adapter's file lacks it, it keeps its initial values
  bool of_transposed = false;  // a factor of experts that are [in, out]

  // Set by Parameters.
  int64_t offset = 0;  // if every parameter lay whole, in the order in which they were added
  int64_t place = 0;   // in this rank's flat buffers
  dist::Range held;    // the values of the flattened parameter that lie there
  bool is_divided = false;
  // Views into the flat buffers. Of experts, they have those that this rank computes.
  at::Tensor value;
  at::Tensor working;   // `value` in the activation dtype
  at::Tensor gradient;  // fp32
  // `value` with all the experts. If it is divided, only rank 0 has this, while it exports or merges.
  at::Tensor whole;

  bool is_of_experts() const { return layout != FileLayout::same && layout != FileLayout::growing; }
  int64_t size() const { return c10::multiply_integers(shape); }
  int64_t padded_size() const;
  int64_t padded_held() const;
  at::Tensor held_in(const at::Tensor& flat) const { return flat.narrow(0, place, held.size); }
  at::Tensor as(at::ScalarType dtype) const {
    return working.scalar_type() == dtype ? working : value.to(dtype);
  }
  at::Tensor fp32() const { return as(at::kFloat); }
};

// A second name for a parameter, as a tied head has for the embedding's.
struct ParameterAlias : Parameter {
  const Parameter* of = nullptr;
  bool transposed = false;
};

// How a job holds the parameters.
struct ParameterPlacement {
  int ranks = 1;
  dist::Share experts;
  // A parameter is divided only if each expert has a multiple of this many values. Otherwise it stays on
  // every rank, so that no block of 8-bit moments lies on two.
  int64_t block = 1;

  bool divides(const Parameter& parameter) const;
};

class Parameters {
 public:
  // Each parameter starts at a multiple of this many elements, so that no quantisation block of the 8-bit
  // optimizer moments spans two parameters.
  static constexpr int64_t kAlignment = 256;

  // A range of the flat buffers for each region. All the ranks are replicas of the first. Those that hold the
  // same experts are replicas of the second.
  enum Region : size_t { kCommon, kDivided };
  using Regions = std::array<dist::Range, 2>;

  // Parameters lie in the order in which they are added. References stay valid.
  const Parameter& add(Parameter parameter);
  const Parameter& alias(std::string name, const Parameter& of, bool transposed);

  const std::deque<Parameter>& all() const { return parameters_; }
  const std::deque<ParameterAlias>& aliases() const { return aliases_; }
  int64_t size() const { return size_; }  // elements so far, with padding
  int64_t count() const;                  // elements without padding

  // Each is padded so that it splits into an aligned part for each of its replicas.
  Regions regions_under(const ParameterPlacement& placement) const;
  // Zeroed.
  void allocate(at::Device device, at::ScalarType dtype, at::ScalarType activation_dtype,
                const ParameterPlacement& placement = {});
  // An alternative to allocate(): aliases the buffers of `other`, the same parameters in another model.
  void share(const Parameters& other);
  // Another: takes a copy of the present values of `other`, and has no gradients.
  void freeze(const Parameters& other);
  void move_to(at::Device device);
  // Updates the copy in the activation dtype. Call it whenever values() has changed.
  void refresh_working() const;

  const at::Tensor& values() const { return values_; }
  const at::Tensor& gradients() const { return gradients_; }

  // These are for parameters that have their buffers.
  const ParameterPlacement& placement() const { return placement_; }
  const Regions& regions() const { return regions_; }
  // Where the parameters lie whose `offset` is from `first` to before `end`. Nothing for a region that has
  // none.
  std::array<std::optional<dist::Range>, 2> places(int64_t first, int64_t end) const;
  bool has_experts() const;
  bool is_divided() const;
  void set_whole(size_t index, at::Tensor whole) { parameters_.at(index).whole = std::move(whole); }

 private:
  void make_views();

  std::deque<Parameter> parameters_;
  std::deque<ParameterAlias> aliases_;
  int64_t size_ = 0;
  ParameterPlacement placement_;
  Regions regions_;
  at::Tensor values_;
  at::Tensor working_;
  at::Tensor gradients_;
};

// A parameter's initial values, in fp32 on the host. They depend on the seed and the parameter's name alone.
at::Tensor starting_values(const Parameter& parameter, uint64_t seed);

}  // namespace upcast
