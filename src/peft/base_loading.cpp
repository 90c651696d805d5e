#include "src/peft/base_loading.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "src/adapter/targets.h"
#include "src/base/projection_facts.h"
#include "src/formats/model_folder.h"
#include "src/model/layers/attention.h"
#include "src/model/layers/experts.h"
#include "src/model/layers/feed_forward.h"
#include "src/model/readout/score.h"
#include "src/peft/adapter_card.h"

namespace upcast {
namespace {

constexpr const char* kReadFiles = R"(weights = {}
for file in Path(base_path).glob("model*.safetensors"):
    weights |= safetensors.torch.load_file(file)
)";

// Formatted with the adapter's scale, and with what rounds the residual if nothing else will.
constexpr const char* kTakeOutShifts =
    R"(# It trained on weights that were rounded after its second half had been taken out of them.
# These lines round them so. Without them it runs on the base as it is, and differs by that rounding.
factors = safetensors.torch.load_file("adapter_model.safetensors")


def shifts():
    for key in factors:
        if key.endswith(".lora_A.weight"):
            a, b = factors[key].chunk(2)[1], factors[key.replace(".lora_A.", ".lora_B.")].chunk(2, 1)[1]
            weight = base.get_parameter(key.removeprefix("base_model.model.").replace(".lora_A.", "."))
            yield weight.data, {} * (b.double() @ a.double()){}


for weight, shift in shifts():
    weight.copy_((weight + shift).float(){})
)";

// How the weight's name ends in transformers' memory, where experts are always fused into two tensors.
std::vector<std::string> name_endings(const Weight& weight) {
  const std::string& name = weight.request.name;
  if (!is_expert(weight.request)) return {"." + leaf_name(name.substr(0, name.rfind('.'))) + ".weight"};
  return {".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj"};
}

class CodeWriter {
 public:
  CodeWriter(const ModelSpec& spec, const BaseLayout& layout, const AdapterConfig& adapter)
      : spec_(&spec), layout_(&layout), adapter_(&adapter) {}

  BaseLoading write(const TokenTables& tables) && {
    const bool stored_scales = any([](const Weight& weight) { return weight.stored->format.has_scales(); });
    const Weight* shifted = rounded_residual();
    const PythonLayers* layers = shifted == nullptr ? quantised_layers() : nullptr;

    std::string arguments = "dtype=dtype";
    // transformers' default attention implementation ignores logit soft-capping.
    if (caps_scores()) arguments += ", attn_implementation=\"eager\"";
    if (layers != nullptr && !stored_scales) {
      loading_.code += layers->config;
      if (const Json wide = modules_left_wide(); wide.size() > 1)
        loading_.code += fmt::format("{} = {}\n", layers->skip, python_literal(wide));
      arguments += fmt::format(", {}", layers->argument);
    }
    loading_.reads_files = stored_scales && layers == nullptr;
    if (loading_.reads_files) decode_files();
    const int64_t rows = tables.head().source.row_count;
    Json config = layout_->source().config();
    if (loading_.reads_files) {
      config.erase("quantization_config");
      if (spec_->multimodal) config[kTextConfig].erase("quantization_config");
    }
    // If the config says tied but the files hold a different head, resize_token_embeddings() would tie them,
    // so untie the config. T5 needs no such change, because its head is then saved in the adapter.
    if (spec_->tied && !spec_->encoder && tables.head().source.name != tables.all().front().source.name)
      config["tie_word_embeddings"] = false;
    if (spec_->score) describe_labels(config);
    load(config, arguments);
    if (spec_->score && spec_->score->pad)
      loading_.code += fmt::format("base.config.get_text_config().pad_token_id = {}\n", *spec_->score->pad);
    if (layers != nullptr) loading_.code += layers->finish;
    if (shifted != nullptr) take_out_shifts(*shifted);
    round_to_storage(layers != nullptr);
    if (shifted != nullptr) {
      loading_.code += "for weight, shift in shifts():\n    weight.sub_(shift)\n";
      loading_.fits_bf16 = false;
    }
    if (rows != spec_->vocabulary)
      loading_.code += fmt::format("base.resize_token_embeddings({}, mean_resizing=False)\n", rows);
    return std::move(loading_);
  }

 private:
  template <class Test>
  bool any(Test test) const {
    return std::ranges::any_of(layout_->weights(), test);
  }

  // A weight that training held with its shift taken out, in a type that rounds the rest. Null if none is.
  const Weight* rounded_residual() const {
    for (const Weight& weight : layout_->weights()) {
      if (layout_->source().shift_of(weight.request.name) && weight.format != WeightFormat()) return &weight;
    }
    return nullptr;
  }

  void take_out_shifts(const Weight& weight) {
    loading_.code += fmt::format(
        kTakeOutShifts, adapter_->lora_alpha / static_cast<double>(adapter_->r),
        weight.request.transposed ? ".T" : "",
        weight.format.quantised() ? "" : fmt::format(".to(torch.{})", torch_dtype_name(weight.format.dtype)));
  }

  bool caps_scores() const {
    return std::ranges::any_of(spec_->layers<AttentionLayerSpec>(),
                               [](const auto* layer) { return layer->softcap != 0; });
  }

  // transformers leaves experts, and T5's wo, as they are.
  bool becomes_quantised_layer(const Weight& weight) const {
    return weight.request.role == WeightRole::projection && !is_expert(weight.request) &&
           !(spec_->encoder && weight.request.name.ends_with(".wo.weight"));
  }

  // The Linear modules that transformers would quantise, and that training does not. It spares the head only
  // where it is given no list.
  Json modules_left_wide() const {
    std::set<std::string> modules = {spec_->score ? ScoreHead::kModule : spec_->head};
    if (spec_->multimodal) modules.insert(spec_->other_modules.begin(), spec_->other_modules.end());
    for (const ExpertsSpec* layer : spec_->layers<ExpertsSpec>()) {
      if (layer->router.is_linear) modules.insert(layer->router.module);
    }
    for (const FeedForwardSpec* layer : spec_->layers<FeedForwardSpec>()) {
      if (!layer->frame.output_gate.empty()) modules.insert(leaf_name(layer->frame.output_gate));
    }
    return modules;
  }

  bool peft_adapts_quantised_layers() const {
    if (adapter_->type != AdapterType::lora || (adapter_->use_dora && spec_->transposed_projections))
      return false;
    Targets targets(*adapter_);
    return !any([&](const Weight& weight) {
      const WeightFormat& format = weight.format;
      return becomes_quantised_layer(weight) &&
             (weight.replaced || targets.adapts_parameter(weight.request.name) ||
              (format.has_scales() &&
               !format.scaled_codec().obstacle(format, projection_facts(weight.request)).empty()));
    });
  }

  // The codec whose quantised layer classes in transformers would reproduce the base as it trained, or null.
  // That is the codec of all the quantised weights on disk or, if none has scales, the one applied at load.
  const Codec* codec_of_layers() const {
    const std::vector<Weight>& weights = layout_->weights();
    const auto scaled = std::ranges::find_if(
        weights, [](const Weight& weight) { return weight.stored->format.has_scales(); });
    if (scaled == weights.end()) {
      const bool rounded = layout_->storage() != Storage::automatic && layout_->changes_bits();
      return rounded ? &WeightFormat::of(layout_->storage()).codec() : nullptr;
    }
    const Codec* codec = &scaled->stored->format.codec();
    const bool misread = any([&](const Weight& weight) {
      return weight.format != weight.stored->format ||
             (weight.format.has_scales() &&
              (&weight.format.codec() != codec || !becomes_quantised_layer(weight)));
    });
    return misread ? nullptr : codec;
  }

  // Null if the generated code must use plain layers, filled with the dequantised values.
  const PythonLayers* quantised_layers() const {
    const Codec* codec = codec_of_layers();
    return codec != nullptr && codec->traits.layers && peft_adapts_quantised_layers() ? &*codec->traits.layers
                                                                                      : nullptr;
  }

  // Emits the code that dequantises the files. The decoders run in the order in
  // which codecs recognise tensors.
  void decode_files() {
    loading_.code += kReadFiles;
    for (const ScaledCodec* codec : std::views::reverse(scaled_codecs())) {
      std::vector<const StoredWeight*> stored;
      bool transposed = false;
      for (const Weight& weight : layout_->weights()) {
        if (&weight.stored->format.codec() != codec) continue;
        stored.push_back(weight.stored.get());
        transposed |= weight.request.transposed;
      }
      if (stored.empty()) continue;
      const PythonDecoder decoder =
          codec->python_decoder(stored, layout_->source().quantisation(), transposed);
      loading_.code += decoder.code;
      if (!decoder.difference.empty()) loading_.difference = decoder.difference;
    }
  }

  void describe_labels(Json& config) const {
    config.update(label_settings(*spec_->score));
    config.erase("num_labels");
  }

  // Emits the from_pretrained() call. `wanted` is the config as Upcast interpreted it. Where the stored
  // config.json differs, the code patches it first.
  void load(Json wanted, std::string arguments) {
    // The adapter replaces a score head that the base may have, whatever its size.
    if (spec_->score && stored_score_head(layout_->source())) arguments += ", ignore_mismatched_sizes=True";
    Json stored = layout_->source().stored_config();
    for (const char* unread : {"architectures", "torch_dtype"}) {
      stored.erase(unread);
      wanted.erase(unread);
    }
    if (wanted != stored || loading_.reads_files) {
      loading_.code +=
          "settings, _ = transformers.PretrainedConfig.get_config_dict(base_path, revision=revision)\n";
      for (const auto& member : stored.items()) {
        if (!wanted.contains(member.key()))
          loading_.code += fmt::format("settings.pop({}, None)\n", python_literal(member.key()));
      }
      for (const auto& member : wanted.items()) {
        if (stored.contains(member.key()) && stored[member.key()] == member.value()) continue;
        loading_.code +=
            fmt::format("settings[{}] = {}\n", python_literal(member.key()), python_literal(member.value()));
      }
      loading_.code += "config = transformers.AutoConfig.for_model(**settings)\n";
    }
    if (loading_.reads_files) {
      loading_.code += fmt::format(
          "model_class = transformers.MODEL_FOR_{}_MAPPING[type(config)]\n"
          "base = model_class.from_pretrained(None, config=config, state_dict=weights, {})\n",
          spec_->score        ? "SEQUENCE_CLASSIFICATION"
          : spec_->encoder    ? "SEQ_TO_SEQ_CAUSAL_LM"
          : spec_->multimodal ? "IMAGE_TEXT_TO_TEXT"
                              : "CAUSAL_LM",
          arguments);
    } else {
      loading_.code += fmt::format(
          "base = transformers.AutoModelFor{}.from_pretrained(\n    base_path, revision=revision, {}{}\n)\n",
          spec_->score        ? "SequenceClassification"
          : spec_->encoder    ? "Seq2SeqLM"
          : spec_->multimodal ? "ImageTextToText"
                              : "CausalLM",
          wanted != stored ? "config=config, " : "", arguments);
    }
  }

  void round_to_storage(bool in_quantised_layers) {
    loading_.fits_bf16 = !any([](const Weight& weight) {
      return !weight.format.quantised() && weight.format.dtype != at::kBFloat16;
    });
    if (!layout_->changes_bits() || layout_->storage() == Storage::automatic) return;
    const WeightFormat format = WeightFormat::of(layout_->storage());
    if (!format.quantised()) {
      loading_.code += "for weight in base.state_dict().values():  # as training held them\n";
      loading_.code += format.codec().python_rounding(format);
      return;
    }

    std::set<std::string> rounded;
    std::set<std::string> kept;
    for (const Weight& weight : layout_->weights()) {
      if (weight.request.role != WeightRole::projection ||
          (in_quantised_layers && becomes_quantised_layer(weight)))
        continue;
      for (const std::string& ending : name_endings(weight))
        (weight.changed_at_load() ? rounded : kept).insert(ending);
    }
    if (std::ranges::any_of(rounded, [&](const std::string& ending) { return kept.contains(ending); }))
      loading_.difference = "it quantises again the layers that the base already stores in that type";
    // A weight that is to be quantised must not be rounded to bf16 first.
    if (!rounded.empty() ||
        any([](const Weight& weight) { return weight.stored->format.dtype != at::kBFloat16; }))
      loading_.fits_bf16 = false;
    if (rounded.empty()) return;

    const bool halves = any([](const Weight& weight) {
      const WeightRequest& request = weight.request;
      return request.role == WeightRole::projection && is_expert(request) && request.expert < 0;
    });
    // Either all the projections are [in, out], or only the experts.
    const auto flips = [](const Weight& weight) { return weight.flipped(); };
    const std::string flipped = !any(flips) ? ""
                                : spec_->transposed_projections
                                    ? ".mT"
                                    : ".transpose(1, 2 if weight.dim() == 3 else 1)";
    loading_.code += fmt::format(
        "quantised = (\"{}\",)\n"
        "for name, weight in base.named_parameters():  # the values that training saw, in {}\n"
        "    if name.endswith(quantised):\n"
        "        for matrix in weight.data.view(-1, weight.shape[-2]{}, weight.shape[-1]){}:\n{}",
        fmt::join(rounded, "\", \""), format.name(), halves ? " // (1 + (\"gate_up\" in name))" : "", flipped,
        format.codec().python_rounding(format));
  }

  const ModelSpec* spec_;
  const BaseLayout* layout_;
  const AdapterConfig* adapter_;
  BaseLoading loading_;
};

}  // namespace

BaseLoading base_loading(const ModelSpec& spec, const BaseLayout& layout, const AdapterConfig& adapter,
                         const TokenTables& tables) {
  return CodeWriter(spec, layout, adapter).write(tables);
}

}  // namespace upcast
