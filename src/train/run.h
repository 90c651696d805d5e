// What every command starts from: the settings, the checkpoint or adapter to use, the base, the data and the
// model, checked against each other. No frozen weight is loaded yet.
#pragma once

#include <memory>
#include <optional>

#include "src/checkpoint/checkpoint.h"
#include "src/data/prepare.h"
#include "src/model/model.h"
#include "src/train/platform.h"

namespace upcast {

// The group of a checkpoint's tensors that holds the parameters.
inline constexpr std::string_view kAdapterGroup = "adapter/";

enum class Purpose { train, eval, merge, export_adapter };

class Run {
 public:
  // Collective. For `train`, a checkpoint must be of the same run; the other commands adopt its settings.
  Run(const Platform& platform, Config config, Purpose purpose);

  const Config& config() const { return config_; }
  const Checkpoint* checkpoint() const { return checkpoint_.get(); }  // may be null
  const BaseSource& source() const { return *source_; }
  const PreparedData& data() const { return data_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const Fingerprints& fingerprints() const { return fingerprints_; }
  // With its parameters on the device: the checkpoint's, those of adapter.init_from, or fresh ones.
  const Model& model() const { return *model_; }
  fs::path saved_base() const { return config_.output / "base"; }

  // Throws NumericalError if adapter.init_from holds a NaN or an infinity. Training and evaluation ask only
  // after a pass over their data, because the report of a pass that meets the value says more.
  void require_finite_start() const;

 private:
  void choose_adapter(Purpose purpose);
  ModelFolders open_base();
  void read_data(const ModelFolders& folders, Purpose purpose);
  void choose_vocabulary(Purpose purpose);
  void check_fingerprints(Purpose purpose);
  void fill_parameters();

  const Platform& platform_;
  Config config_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::optional<StartingTensors> start_;
  std::optional<std::string> not_finite_at_start_;
  std::optional<BaseSource> source_;
  ModelSpec spec_;
  PreparedData data_;
  Vocabulary vocabulary_;
  Fingerprints fingerprints_;
  std::unique_ptr<Model> model_;
};

// A model without an adapter, ready to evaluate.
std::unique_ptr<Model> plain_model(const Platform& platform, const BaseSource& source, Storage storage,
                                   int64_t vocabulary_rows);

// Rank 0 writes the PEFT folder OUTPUT/adapter.
void export_adapter(dist::Job& job, const Run& run, std::optional<int64_t> step,
                    std::optional<double> eval_loss);

}  // namespace upcast
