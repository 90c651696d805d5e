#include "src/model/base_loading.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "src/adapter/targets.h"
#include "src/formats/adapter_card.h"

namespace upcast {
namespace {

using kernels::Encoding;

constexpr const char* kNf4OnLoad = R"(nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
)";

constexpr const char* kNf4Layers = R"(for layer in base.modules():
    if isinstance(layer, bnb.nn.Linear4bit):
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
)";

constexpr const char* kReadFiles = R"(weights = {}
for file in Path(base_path).glob("model*.safetensors"):
    weights |= safetensors.torch.load_file(file)
)";

// As one row, because bitsandbytes' CPU decoder goes wrong where a block crosses rows.
constexpr const char* kDecodeNf4 = R"(for name in [name for name in weights if name + ".absmax" in weights]:
    parts = {{key: weights.pop(key) for key in list(weights) if key.startswith(name + ".")}}
    state = bnb.functional.QuantState.from_dict(parts, "cpu")
    shape, state.shape, state.dtype = state.shape, torch.Size([1, state.shape.numel()]), dtype
    weights[name] = bnb.functional.dequantize_4bit(weights[name], state).view(shape){}
)";

constexpr const char* kDecodeFp8 = R"(for name in [name for name in weights if name + "{0}" in weights]:
    codes, scales = weights[name].float(), weights.pop(name + "{0}").float(){1}
{2}    weights[name] = (codes * scales).to(dtype)
)";

constexpr const char* kSpreadBlocks = R"(    rows, columns = codes.shape[-2:]
    scales = scales.view(*codes.shape[:-2], -(-rows // {0}), -1)
    scales = scales.repeat_interleave({0}, -2).repeat_interleave({1}, -1)[..., :rows, :columns]
)";

constexpr const char* kRoundToNf4 =
    R"(            packed = bnb.functional.quantize_4bit(matrix.reshape(1, -1), quant_type="nf4", compress_statistics=True)
            matrix.copy_(bnb.functional.dequantize_4bit(*packed).view(matrix.shape))
)";

constexpr const char* kRoundToFp8 =
    R"(            for block in [block for rows in matrix.split({1}) for block in rows.split({2}, 1)]:
                scale = block.abs().max().clamp(min=1e-30) / torch.finfo(torch.{0}).max
                block.copy_((block / scale).to(torch.{0}).float() * scale)
)";

bool is_expert(const Weight& weight) {
  return weight.request.name.find(".experts.") != std::string::npos;
}

// How the weight's name ends in transformers' memory, where experts are always fused into two tensors.
std::vector<std::string> name_endings(const Weight& weight) {
  const std::string& name = weight.request.name;
  if (!is_expert(weight)) return {"." + leaf_name(name.substr(0, name.rfind('.'))) + ".weight"};
  return {".experts.gate_up_proj", ".experts.down_proj"};
}

class CodeWriter {
 public:
  CodeWriter(const ModelSpec& spec, const BaseLayout& layout, const AdapterConfig& adapter)
      : spec_(&spec), layout_(&layout), adapter_(&adapter) {}

  BaseLoading write(const TokenTables& tables) && {
    const bool stored_nf4 = any([](const Weight& w) { return w.stored->format.encoding == Encoding::nf4; });
    const bool stored_fp8 =
        any([](const Weight& w) { return w.stored->format.encoding == Encoding::scaled; });
    const bool to_nf4 = layout_->storage() == Storage::nf4 && layout_->changes_bits();
    const bool in_4_bits =
        !stored_fp8 && peft_takes_4_bits() && (stored_nf4 ? transformers_reads_stored_nf4() : to_nf4);

    std::string arguments = "dtype=dtype";
    // transformers' default attention has no cap on the scores.
    if (caps_scores()) arguments += ", attn_implementation=\"eager\"";
    if (in_4_bits && !stored_nf4) {
      loading_.code += kNf4OnLoad;
      arguments += ", quantization_config=nf4";
    }
    loading_.reads_files = (stored_nf4 || stored_fp8) && !in_4_bits;
    if (loading_.reads_files) {
      loading_.code += kReadFiles;
      if (stored_nf4) loading_.code += fmt::format(kDecodeNf4, spec_->transposed_projections ? ".T" : "");
      if (stored_fp8) decode_fp8();
    }
    const int64_t rows = tables.head().source.row_count;
    Json config = layout_->source().config();
    if (loading_.reads_files) config.erase("quantization_config");
    // A resize would tie a head that the files hold apart. T5's is then in the adapter.
    if (spec_->tied && !spec_->encoder && tables.head().source.name != tables.all().front().source.name)
      config["tie_word_embeddings"] = false;
    load(config, arguments);
    if (in_4_bits) loading_.code += kNf4Layers;
    round_to_storage(in_4_bits);
    if (rows != spec_->vocabulary)
      loading_.code += fmt::format("base.resize_token_embeddings({}, mean_resizing=False)\n", rows);
    return std::move(loading_);
  }

 private:
  template <class Test>
  bool any(Test test) const {
    return std::ranges::any_of(layout_->weights(), test);
  }

  bool caps_scores() const {
    for (const BlockSpec& block : spec_->decoder.blocks) {
      for (const SublayerSpec& sublayer : block.sublayers) {
        const auto* attention = std::get_if<AttentionLayerSpec>(&sublayer.branch);
        if (attention && attention->softcap != 0) return true;
      }
    }
    return false;
  }

  // transformers leaves experts, and T5's wo, as they are.
  bool becomes_4_bit_layer(const Weight& weight) const {
    return weight.request.role == WeightRole::projection && !is_expert(weight) &&
           !(spec_->encoder && weight.request.name.ends_with(".wo.weight"));
  }

  // Otherwise the code gives dense layers the values of the 4-bit ones.
  bool peft_takes_4_bits() const {
    if (adapter_->type != AdapterType::lora || (adapter_->use_dora && spec_->transposed_projections))
      return false;
    Targets targets(*adapter_);
    return !any([&](const Weight& weight) {
      return becomes_4_bit_layer(weight) &&
             (weight.replaced || targets.adapts_parameter(weight.request.name) ||
              (weight.format.encoding == Encoding::nf4 && weight.cols % weight.format.block_cols != 0));
    });
  }

  bool transformers_reads_stored_nf4() const {
    return !any([&](const Weight& weight) {
      return weight.format != weight.stored->format ||
             (weight.format.encoding == Encoding::nf4 && !becomes_4_bit_layer(weight));
    });
  }

  // transformers' own decoder takes blocks that divide the matrix, and none of the other layouts.
  void decode_fp8() {
    const auto& announced = layout_->source().quantisation().formats;
    const auto blocks = std::ranges::find_if(
        announced, [](const WeightFormat& format) { return format.block_rows > 0 && format.block_cols > 0; });
    std::set<std::string> decoders;
    for (const Weight& weight : layout_->weights()) {
      const StoredWeight& stored = *weight.stored;
      if (stored.format.encoding != Encoding::scaled) continue;
      const bool spans_rows = stored.format.block_cols >= stored.cols() &&
                              (stored.format.block_rows == 1 || stored.format.block_rows >= stored.rows());
      const bool in_blocks =
          blocks != announced.end() &&
          std::min(blocks->block_rows, stored.rows()) == std::min(stored.format.block_rows, stored.rows()) &&
          std::min(blocks->block_cols, stored.cols()) == std::min(stored.format.block_cols, stored.cols());
      if (!in_blocks && !spans_rows) decoders.insert("");
      decoders.insert(fmt::format(kDecodeFp8, stored.scales.name.substr(stored.data.name.size()),
                                  stored.scales.dtype == at::kByte ? ".sub(127).exp2()" : "",
                                  in_blocks
                                      ? fmt::format(kSpreadBlocks, blocks->block_rows, blocks->block_cols)
                                      : "    scales = scales.view(*codes.shape[:-2], -1, 1)\n"));
    }
    if (decoders.size() == 1) {
      loading_.code += *decoders.begin();
      return;
    }
    loading_.code += "raise NotImplementedError(\"Decode the base's fp8 weights here, or use the merge.\")\n";
    loading_.difference = "the base mixes several layouts of fp8 scales, which it cannot decode";
  }

  // `wanted` is the config as Upcast read it, which transformers may not find in the stored one.
  void load(Json wanted, const std::string& arguments) {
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
          spec_->encoder ? "SEQ_TO_SEQ_CAUSAL_LM" : "CAUSAL_LM", arguments);
    } else {
      loading_.code += fmt::format(
          "base = transformers.AutoModelFor{}.from_pretrained(\n    base_path, revision=revision, {}{}\n)\n",
          spec_->encoder ? "Seq2SeqLM" : "CausalLM", wanted != stored ? "config=config, " : "", arguments);
    }
  }

  void round_to_storage(bool in_4_bits) {
    loading_.fits_bf16 = !any([](const Weight& weight) {
      return !weight.format.quantised() && weight.format.dtype != at::kBFloat16;
    });
    if (!layout_->changes_bits() || layout_->storage() == Storage::automatic) return;
    const WeightFormat format = WeightFormat::of(layout_->storage());
    if (!format.quantised()) {
      loading_.code += fmt::format(
          "for weight in base.state_dict().values():  # as training held them\n"
          "    weight.copy_(weight.to(torch.{}))\n",
          torch_dtype_name(format.dtype));
      return;
    }

    std::set<std::string> rounded;
    std::set<std::string> kept;
    for (const Weight& weight : layout_->weights()) {
      if (weight.request.role != WeightRole::projection || (in_4_bits && becomes_4_bit_layer(weight)))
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

    const bool nf4 = format.encoding == Encoding::nf4;
    const bool halves =
        any([](const Weight& weight) { return is_expert(weight) && weight.request.expert < 0; });
    loading_.code += fmt::format(
        "quantised = (\"{}\",)\n"
        "for name, weight in base.named_parameters():  # the values that training saw, in {}\n"
        "    if name.endswith(quantised):\n"
        "        for matrix in weight.data.view(-1, weight.shape[-2]{}, weight.shape[-1]){}:\n{}",
        fmt::join(rounded, "\", \""), format.name(), halves ? " // (1 + (\"gate_up\" in name))" : "",
        nf4 && spec_->transposed_projections ? ".mT" : "",
        nf4 ? kRoundToNf4
            : fmt::format(kRoundToFp8, format.dtype == at::kFloat8_e5m2 ? "float8_e5m2" : "float8_e4m3fn",
                          format.block_rows, format.block_cols));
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
