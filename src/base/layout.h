// Where each frozen weight lies. A model declares its weights in units; a unit is one byte buffer, sharded
// over the ranks and gathered whole. Where ranks divide the experts among them, each moves its own into units
// that stay resident.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dist/placement.h"
#include "kernels/matrix.h"
#include "src/base/codecs/format.h"
#include "src/base/source.h"

namespace upcast {

struct WeightRequest {
  std::string name;            // the tensor's full name in transformers
  std::vector<int64_t> shape;  // what the config implies for that tensor; any other is refused
  WeightRole role = WeightRole::other;
  bool transposed = false;  // stored [in, out]
  int64_t expert = -1;      // of a tensor [experts, out, in], this matrix alone
  // Of a table, `row_count` rows alone (-1: all). Rows past the stored ones, as new tokens have, are zero.
  int64_t first_row = 0;
  int64_t row_count = -1;
  // Of an expert's weight, however the files hold it: which expert, and how many its layer has.
  struct Routed {
    int64_t index = 0;
    int64_t count = 0;
  };
  std::optional<Routed> routed;

  std::vector<int64_t> part_shape() const;  // of the expert or the rows asked for
  int64_t first_value() const;              // where that part starts in the flattened tensor
};

struct WeightId {
  static constexpr int kNoUnit = -1;  // of a replaced weight
  int unit = kNoUnit;
  int index = -1;
  explicit operator bool() const { return index >= 0; }
  auto operator<=>(const WeightId&) const = default;
};

// A request, and what loading makes of it.
struct Weight {
  WeightRequest request;
  std::shared_ptr<const StoredWeight> stored;
  WeightFormat format;  // in memory
  int64_t rows = 0;     // in memory; a vector is one row
  int64_t cols = 0;
  int64_t offset = 0;  // in its unit
  int64_t bytes = 0;   // codes and scales
  int64_t spare = 0;   // zeros after each row, which `bytes` does not count
  bool replaced = false;
  enum class Home { own_unit, resident_unit, other_rank } home = Home::own_unit;

  int64_t extent() const { return spare == 0 ? bytes : bytes / cols * (cols + spare); }  // in its unit
  // Some formats are always [out, in], and so hold the transpose of a request that is [in, out].
  bool flipped() const { return format.flips(request.transposed); }
  bool changed_at_load() const { return !is_lossless(stored->format, format); }
};

// Weights lie in the order of declaration, each on a 256-byte boundary but for the later parts of a block
// with spare room. Every rank makes the same calls.
class BaseLayout {
 public:
  BaseLayout(BaseSource source, Storage storage);

  int add_unit(std::string name);
  // Throws InputError if the tensor is missing, or has another shape or a dtype that is not for weights.
  WeightId add(int unit, WeightRequest request);
  // A weight that a trainable copy replaces. It takes no bytes and is in no UnitView, but the merge knows it.
  WeightId add_replaced(WeightRequest request);
  // Records that these consecutive projections of one unit are multiplied as one matrix: Q, K and V, an
  // expert's gate and up, or a single weight. A group with a replaced part is not one matrix, and is ignored.
  void fuse(std::span<const WeightId> parts);

  const BaseSource& source() const { return source_; }
  Storage storage() const { return storage_; }
  int units() const { return static_cast<int>(units_.size()); }
  const std::string& unit_name(int unit) const { return units_.at(unit).name; }
  std::vector<int64_t> unit_sizes() const;
  const std::vector<int>& unit_weights(int unit) const { return units_.at(unit).weights; }
  const std::vector<Weight>& weights() const { return weights_; }  // by WeightId::index
  const Weight& weight(WeightId id) const { return weights_.at(id.index); }
  // The unit that has this rank's experts of `unit`, after with_resident_experts().
  std::optional<int> resident_unit(int unit) const { return units_.at(unit).resident; }
  // For a shard group of that many ranks.
  std::vector<dist::PlacedUnit> placed_units(int shard_size) const;

  // Over all ranks, codes and scales, by WeightFormat::name().
  std::map<std::string, int64_t> bytes_by_format() const;
  bool changes_bits() const;  // whether loading rounds any weight; widening does not count

  // The values that training sees (after conversion or quantisation), read from disk: fp32 on the host, of
  // shape part_shape(). Not collective. The request need not have been added.
  at::Tensor read(const WeightRequest& request) const;
  at::Tensor read(WeightId id) const { return read(weight(id).request); }

  // What loading would make of a request, which is checked but not added.
  Weight resolve(WeightRequest request) const;
  // The same units and ids under another model.storage, without spare room or the source's shifts.
  BaseLayout with_storage(Storage storage) const;
  // The same units and ids, with room for LoRA's factors to ride in the frozen product: a fused group becomes
  // one block [rows of all parts + spare, cols + spare], whose spare values load as zeros. That takes parts
  // that are plain, of `dtype`, equally wide in multiples of 8, and not transposed unless there is only one.
  // Other groups lie as before. `spare` is a multiple of 64, and 0 gives none.
  BaseLayout with_spare(int64_t spare, at::ScalarType dtype) const;
  // The same ids, with the experts taken out of their units. Those of `share` go into further units, one for
  // each that had experts. A share of one rank changes nothing. It has no spare room.
  BaseLayout with_resident_experts(dist::Share share) const;

 private:
  struct Unit {
    std::string name;
    int64_t size = 0;
    std::vector<int> weights;
    std::optional<int> resident;
  };

  bool forms_block(int first, int parts, at::ScalarType dtype) const;

  BaseSource source_;
  Storage storage_;
  std::vector<Unit> units_;
  std::vector<Weight> weights_;
  std::map<int, int> fused_;  // each group's number of parts, by the index of its first weight
};

// The weights of one gathered unit, and of its resident unit. What it returns points into their bytes, and
// must not outlive them.
class UnitView {
 public:
  UnitView() = default;
  UnitView(const BaseLayout& layout, int unit, at::Tensor bytes, at::Tensor resident = {})
      : layout_(&layout), unit_(unit), bytes_(std::move(bytes)), resident_(std::move(resident)) {}

  // Take the orientation from the result: a flipped() weight is not `transposed`.
  // With spare room, its `data` has the row stride cols + spare.
  kernels::Matrix matrix(WeightId id) const;
  // A plain weight, as every one of WeightRole::other is: fp32, bf16 or fp16, of shape part_shape().
  at::Tensor tensor(WeightId id) const;

 private:
  const Weight& find(WeightId id) const;

  const BaseLayout* layout_ = nullptr;
  int unit_ = -1;
  at::Tensor bytes_;
  at::Tensor resident_;
};

}  // namespace upcast
