#include "src/model/readout/score.h"

#include <fmt/format.h>

#include "src/formats/model_folder.h"

namespace upcast {
namespace {

class ScoreReading : public Reading {
 public:
  ScoreReading(const Parameter& weight, const at::Tensor& input, float scale)
      : weight_(weight), input_(input.to(at::kFloat)), scale_(scale) {}

  void forward(const StagePass& outer, size_t /*visit*/) override {
    const StagePass pass = outer.with_rows(outer.batch->supervised_rows);
    values_ = pass.product(input_, weight_.fp32().t());
    pass.probe_forward(ScoreHead::kModule, "product", values_);
  }

  ReadoutValues values() const override { return {values_}; }

  at::Tensor backward(const StagePass& outer, const at::Tensor& weights) override {
    const StagePass pass = outer.with_rows(outer.batch->supervised_rows);
    const at::Tensor d_values = weights.mul(scale_);
    pass.add_product(weight_.gradient, d_values.t(), input_);
    at::Tensor d_input = pass.product(d_values, weight_.fp32()).to(pass.dtype());
    pass.probe_backward(ScoreHead::kModule, "product", d_input);
    return d_input;
  }

 private:
  const Parameter& weight_;
  at::Tensor input_;
  float scale_;
  at::Tensor values_;
};

class ScoreReadout : public Readout {
 public:
  explicit ScoreReadout(const Parameter& weight) : weight_(weight) {}

  std::vector<int> units() const override { return {-1}; }
  std::unique_ptr<Reading> start(const at::Tensor& input, const ReadoutRequest& request) const override {
    TORCH_CHECK(request.gradient != ReadoutRequest::Gradient::of_sum, "scores need weights for a gradient");
    return std::make_unique<ScoreReading>(weight_, input, request.scale);
  }
  int64_t scratch_bytes(const StagePass& /*pass*/, int64_t /*rows*/) const override { return 0; }

 private:
  const Parameter& weight_;
};

}  // namespace

std::unique_ptr<Readout> make_score_readout(const Builder& builder, AdapterSet& set, const ScoreHead& head) {
  constexpr double kDeviation = 0.02;  // transformers' usual initializer_range
  const BaseSource& source = builder.layout.source();
  const WeightRequest request{ScoreHead::kWeight, {std::ssize(head.labels), builder.spec.table_width}};
  const bool is_stored = source.contains(request.name) && source.shape(request.name) == request.shape;
  return std::make_unique<ScoreReadout>(
      set.parameters.add({.name = request.name,
                          .shape = request.shape,
                          .initialise = is_stored ? builder.copy_of(request) : normal_with(kDeviation),
                          .may_be_absent = true}));
}

const Parameter& score_weight(const AdapterSet& set) {
  return *std::ranges::find(set.parameters.all(), ScoreHead::kWeight, &Parameter::name);
}

void add_score_edits(const ModelSpec& spec, const AdapterSet& set, ModelEdits& edits) {
  const ScoreHead& head = spec.score.value();
  edits.added[ScoreHead::kWeight] = score_weight(set).fp32().cpu();
  edits.dropped.push_back(spec.head + ".weight");
  edits.config_patch["pad_token_id"] = head.pad ? Json(*head.pad) : Json();
  edits.outer_settings = label_settings(head);
  edits.outer_settings.update(
      {{"num_labels", nullptr},
       {"problem_type", head.labels.size() > 1 ? Json("single_label_classification") : Json()}});
}

Json label_settings(const ScoreHead& head) {
  Json names;
  Json indices;
  for (size_t index = 0; index < head.labels.size(); ++index) {
    names[std::to_string(index)] = head.labels[index];
    indices[head.labels[index]] = index;
  }
  return {{"id2label", names}, {"label2id", indices}};
}

std::vector<std::string> unnamed_labels(int64_t count) {
  std::vector<std::string> labels;
  labels.reserve(count);
  for (int64_t index = 0; index < count; ++index) labels.push_back(fmt::format("LABEL_{}", index));
  return labels;
}

std::optional<ScoreHead> stored_score_head(const BaseSource& source) {
  const Json& config = source.stored_config();
  const Json names = config.value("id2label", Json());
  // Until the weights are here, the config's class must tell. Two labels are transformers' default.
  int64_t count = names.is_object() ? std::ssize(names) : 2;
  if (source.has_weights()) {
    if (!source.contains(ScoreHead::kWeight) || source.shape(ScoreHead::kWeight).size() != 2) return {};
    count = source.shape(ScoreHead::kWeight).front();
  } else if (config.value("architectures", Json()).dump().find("ForSequenceClassification") ==
             std::string::npos) {
    return {};
  }

  ScoreHead head{unnamed_labels(count)};
  for (int64_t index = 0; names.is_object() && index < count; ++index) {
    if (const Json name = names.value(std::to_string(index), Json()); name.is_string())
      head.labels[index] = name;
  }
  if (const Json pad = setting_or_text_setting(config, "pad_token_id"); pad.is_number_integer())
    head.pad = pad;
  return head;
}

Vocabulary stored_vocabulary(const ModelSpec& spec, const BaseSource& source) {
  const bool has_head = spec.tied || source.contains(spec.head + ".weight");
  return {.rows = spec.vocabulary, .score = has_head ? std::nullopt : stored_score_head(source)};
}

Json score_json(const ScoreHead& head) {
  return {{"labels", head.labels}, {"pad", head.pad ? Json(*head.pad) : Json()}};
}

ScoreHead score_from_json(const Json& json) {
  ScoreHead head{json.at("labels").get<std::vector<std::string>>()};
  if (!json.at("pad").is_null()) head.pad = json.at("pad").get<int64_t>();
  return head;
}

}  // namespace upcast
