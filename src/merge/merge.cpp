#include "src/merge/merge.h"

#include <ATen/ops/empty.h>

#include "dist/communicator.h"
#include "dist/placement.h"
#include "dist/together.h"
#include "kernels/random.h"
#include "src/base/codecs/codec.h"
#include "src/base/loader.h"
#include "src/formats/safetensors.h"
#include "src/merge/plan.h"
#include "src/merge/rounding.h"
#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

using kernels::Matrix;

constexpr int64_t kCopyBytes = 8 << 20;

Matrix moved(Matrix matrix, at::Device device) {
  for (at::Tensor* part : {&matrix.data, &matrix.scales, &matrix.nested}) {
    if (part->defined()) *part = part->to(device);
  }
  return matrix;
}

// Collective. Each rank reads one part, straight into its place.
at::Tensor gather_unit(dist::Communicator& group, at::Device device, const kernels::Kernels& kernels,
                       const BaseLayout& layout, int unit, int64_t size,
                       const std::function<void()>& wait_for_writer) {
  const dist::Shard shard = dist::shard_of(size, group.rank(), group.size());
  at::Tensor all = at::empty({shard.stride * group.size()}, at::TensorOptions(device).dtype(at::kByte));
  const at::Tensor mine = all.narrow(0, shard.stride * group.rank(), shard.stride);
  Loader(layout, device, kernels).load(unit, shard.offset, mine);
  wait_for_writer();  // which may take longer than a collective should wait
  group.all_gather(all, mine)->wait();
  group.synchronize();
  return all;
}

// Rank 0's side of the merge.
class Writer {
 public:
  Writer(at::Device device, const kernels::Kernels& kernels, const BaseSource& trained,
         const BaseLayout& layout, const MergePlan& plan, const MergeOptions& options, fs::path folder)
      : device_(device),
        kernels_(&kernels),
        trained_(&trained),
        layout_(&layout),
        plan_(&plan),
        options_(&options),
        folder_(std::move(folder)),
        weights_(folder_, plan.tensors()),
        reports_(plan.outputs.size()) {}

  // `base` is the piece's weight, on the device.
  void write(const Piece& piece, const Matrix& base) {
    const Weight& weight = layout_->weights()[piece.weight];
    const StoredWeight& output = plan_->outputs[piece.output];
    const bool edited = piece.edit != nullptr && (piece.edit->delta || piece.edit->replacement.defined());
    Matrix merged;
    if (!edited && same_codes(weight.format, output.format)) {
      merged = with_same_codes(moved(base, at::kCPU), output.format);
    } else {
      const Rounded rounded = merge(weight, base, edited ? piece.edit : nullptr, output);
      TensorReport& report = reports_[piece.output];
      report.name = output.name;
      report.format = output.format.name();
      if (edited)
        report.rounding =
            report.rounding.empty() || report.rounding == rounded.rounding ? rounded.rounding : "mixed";
      report.sums += rounded.sums;
      merged = rounded.matrix;
    }
    output.format.codec().write(weights_, output, weight.request.first_value(), merged);
  }

  void copy(const TensorInfo& tensor) {
    std::vector<std::byte> bytes;
    for (int64_t at = 0; at < tensor.bytes(); at += kCopyBytes) {
      bytes.resize(std::min(kCopyBytes, tensor.bytes() - at));
      layout_->source().tensors().read(tensor.name, at, bytes);
      weights_.write(tensor.name, at, bytes);
    }
  }

  MergeReport finish() {
    for (const auto& [name, values] : plan_->added) weights_.write(name, 0, tensor_bytes(values));
    weights_.finish();
    const fs::path& source = layout_->source().folder();
    copy_side_files(source, folder_, /*with_tokenizer=*/options_->tokenizer.empty());
    write_files(folder_, options_->tokenizer);
    for (const fs::path& file : plan_->stale_files) fs::remove(folder_ / file);
    write_file(folder_ / "config.json", json_text(plan_->config));
    MergeReport report{options_->settings, options_->step, {}, std::ssize(plan_->copies)};
    for (TensorReport& tensor : reports_) {
      if (tensor.rounding.empty()) tensor.rounding = "nearest";
      if (!tensor.name.empty()) report.tensors.push_back(std::move(tensor));
    }
    return report;
  }

 private:
  // The delta, or the replacement, of `edit`: fp32 [rows, cols] as the request has them.
  at::Tensor evaluate(const WeightEdit& edit, const Weight& weight, const at::Tensor& base) const {
    const std::vector<int64_t> shape = weight.request.part_shape();
    const at::Tensor result = edit.delta ? edit.delta(base.view(shape)) : edit.replacement;
    TORCH_CHECK(result.sizes() == shape, "the edit of ", weight.request.name, " has shape ", result.sizes());
    const at::Tensor values =
        result.to(device_, at::kFloat, false, result.is_alias_of(base)).contiguous().view(base.sizes());
    if (!std::isfinite(values.max().item<float>()) || !std::isfinite(values.min().item<float>())) {
      throw NumericalError(
          "What the adapter adds to {} is not finite, so nothing was merged. Choose an earlier "
          "checkpoint with checkpoint.from.",
          weight.request.name);
    }
    return values;
  }

  Rounded merge(const Weight& weight, Matrix base, const WeightEdit* edit, const StoredWeight& output) const {
    const auto turned = [](const at::Tensor& values, bool turn) {
      return turn ? values.t().contiguous() : values;
    };
    const bool flipped = output.format.flips(weight.request.transposed);
    RoundingTask task{.format = output.format, .scale_rule = output.scale_rule};
    task.key = kernels::random_bits(options_->seed,
                                    Hasher().add(output.name).add(weight.request.first_value()).digest());
    const bool is_shifted = layout_->source().shift_of(weight.request.name) != nullptr;
    if (output.format.has_scales() && same_codes(weight.format, output.format) && !is_shifted)
      task.base = moved(base, at::kCPU);

    at::Tensor values = at::empty({base.rows, base.cols}, at::TensorOptions(device_).dtype(at::kFloat));
    kernels_->widen(base, values);
    values = turned(values, weight.flipped());
    at::Tensor delta = edit != nullptr ? evaluate(*edit, weight, values) : at::Tensor();
    // The part that the adapter took over from the weight goes back to it. The delta is what was learned.
    if (const WeightShift* shift = trained_->shift_of(weight.request.name)) {
      delta = shift->subtracted_from(delta);
      if (is_shifted) values = shift->added_to(values);
    }
    const bool replaced = edit != nullptr && (!edit->delta || edit->replaces);
    if (replaced) {
      std::swap(values, delta);
      delta.neg_().add_(values);
    } else if (edit != nullptr) {
      values.add_(delta);
    }

    task.values = turned(values, flipped).cpu();
    if (delta.defined()) task.delta = turned(delta, flipped).cpu();
    const bool from_sum = replaced || is_shifted || weight.flipped();
    task.round_plain = [&](const kernels::Rounding& rounding) {
      return kernels_
          ->widen_add_round(from_sum ? Matrix::dense(values) : base, from_sum ? at::Tensor() : delta,
                            rounding)
          .cpu();
    };
    return round_merged(task, options_->settings.rounding);
  }

  at::Device device_;
  const kernels::Kernels* kernels_;
  const BaseSource* trained_;
  const BaseLayout* layout_;
  const MergePlan* plan_;
  const MergeOptions* options_;
  fs::path folder_;
  ModelWeightsWriter weights_;
  std::vector<TensorReport> reports_;  // by output
};

// Under another merge.dtype, the source's quantization_config is gone. What it described in modules that took
// no part in training is declared too, so that the merge widens it.
BaseLayout layout_to_merge(const BaseLayout& trained, const ModelEdits& edits, const MergeOptions& options) {
  BaseLayout layout =
      options.settings.base == MergeBase::original ? trained.with_storage(Storage::automatic) : trained;
  const BaseSource& source = trained.source();
  if (options.settings.dtype == Storage::automatic) return layout;
  for (const std::string& module : edits.other_modules) {
    for (const std::string& prefix : source.spellings(module + ".")) {
      for (const StoredWeight& weight : scaled_weights(source.tensors(), source.quantisation(), prefix)) {
        for (int64_t matrix = 0; matrix < weight.matrices(); ++matrix)
          layout.add_replaced(
              {.name = weight.name, .shape = weight.shape, .expert = weight.shape.size() == 3 ? matrix : -1});
      }
    }
  }
  return layout;
}

}  // namespace

void check_merge(const BaseLayout& trained, const ModelEdits& edits, const MergeOptions& options) {
  plan_merge(layout_to_merge(trained, edits, options), edits, options);
}

MergeReport merge_model(dist::Job& job, at::Device device, const kernels::Kernels& kernels,
                        const BaseLayout& trained, const ModelEdits& edits, const MergeOptions& options,
                        const fs::path& folder) {
  const dist::Job::LongWork long_work(job, "merging");
  const BaseLayout layout = layout_to_merge(trained, edits, options);
  const MergePlan plan = plan_merge(layout, edits, options);
  std::optional<Writer> writer;
  if (job.rank() == 0) writer.emplace(device, kernels, trained.source(), layout, plan, options, folder);
  std::vector<std::vector<const Piece*>> pieces_of(layout.weights().size());
  for (const Piece& piece : plan.pieces) pieces_of[piece.weight].push_back(&piece);

  // Every rank throws the writer's error, so that a sweep can go on with its other members.
  std::exception_ptr failure;
  const auto wait_for_writer = [&] {
    dist::together(job, [&] {
      if (failure) std::rethrow_exception(failure);
      return "";
    });
  };

  const auto group = dist::make_world(job, device);
  const std::vector<int64_t> sizes = layout.unit_sizes();
  for (int unit = 0; unit < layout.units(); ++unit) {
    const std::vector<int>& weights = layout.unit_weights(unit);
    if (std::ranges::all_of(weights, [&](int index) { return pieces_of[index].empty(); })) continue;
    if (options.check_stop) options.check_stop();
    job.set_activity("merging " + layout.unit_name(unit));
    const UnitView view(layout, unit,
                        gather_unit(*group, device, kernels, layout, unit, sizes[unit], wait_for_writer));
    if (!writer) continue;
    try {
      for (const int index : weights) {
        for (const Piece* piece : pieces_of[index]) writer->write(*piece, view.matrix({unit, index}));
      }
    } catch (const NumericalError&) {
      failure = std::current_exception();
    }
  }

  MergeReport report{options.settings};
  wait_for_writer();
  dist::on_rank_zero(job, [&] {
    job.set_activity("writing the merged model");
    for (const Piece& piece : plan.pieces) {
      const Weight& weight = layout.weights()[piece.weight];
      if (weight.replaced)
        writer->write(piece, moved(WeightReader(layout.source()).read_matrix(weight), device));
    }
    for (const TensorInfo& tensor : plan.copies) writer->copy(tensor);
    report = writer->finish();
    return "";
  });
  return report;
}

}  // namespace upcast
