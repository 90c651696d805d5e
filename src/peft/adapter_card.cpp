#include "src/peft/adapter_card.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "src/adapter/decomposition.h"
#include "src/config/settings.h"
#include "src/formats/model_folder.h"
#include "src/support/printable.h"

namespace upcast {
namespace {

// Numbers, choices and patterns of parameters' names only. Any other setting may hold a path, or text from
// the data.
constexpr const char* kListedSettings[] = {"model.storage",          "objective.type",
                                           "objective.beta",         "objective.loss_type",
                                           "precision.compute",      "data.train_on",
                                           "data.max_length",        "train.global_batch_size",
                                           "train.epochs",           "train.seed",
                                           "optimizer.name",         "optimizer.learning_rate",
                                           "optimizer.schedule",     "optimizer.warmup_steps",
                                           "optimizer.min_lr_ratio", "optimizer.rate_multipliers",
                                           "optimizer.weight_decay", "optimizer.max_grad_norm"};

// JSON, with an escape for each character that could end a code span, a cell or a fence, or open a tag.
std::string inert_json(const std::string& json) {
  std::string text;
  for (const char c : printable_json(json)) {
    const bool active = c == '<' || c == '>' || c == '`';
    text += active ? fmt::format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  }
  return text;
}

std::string one_line(const Json& value, Json::error_handler_t on_bad_text = Json::error_handler_t::replace) {
  return value.dump(-1, ' ', false, on_bad_text);
}

std::string markdown_text(const std::string& name) {
  const std::string valid = printable(name);
  const auto in_word = [&](size_t i) {
    return i < valid.size() && std::isalnum(static_cast<unsigned char>(valid[i]));
  };
  std::string text;
  for (size_t i = 0; i < valid.size(); ++i) {
    const auto c = static_cast<unsigned char>(valid[i]);
    const bool plain = in_word(i) || c >= 0x80 || c == '/' || c == '-' || c == '.' || c == ' ' ||
                       (c == '_' && in_word(i - 1) && in_word(i + 1));
    text += plain ? std::string(1, valid[i]) : fmt::format("&#{};", static_cast<int>(c));
  }
  return text;
}

std::string table_row(const std::string& name, const Json& value) {
  std::string cell;
  for (const char c : inert_json(brief(value))) cell += c == '|' ? "\\|" : std::string(1, c);
  return fmt::format("| {} | `{}` |\n", name, cell);
}

std::string compute_of(const PeftExport& contents) {
  const Json compute = contents.card.value("precision.compute", Json());
  return compute.is_string() ? compute.get<std::string>() : "auto";
}

// Python code that searches for the base's folder by name. Another model may have the same name, as every
// run's `merged` folder does, so the code also compares checksums of the weights and the config.
std::string search_for(const PublishedBase& base) {
  std::string pattern;
  for (const char c : base.name) pattern += c == '[' || c == '?' ? fmt::format("[{}]", c) : std::string(1, c);
  while (pattern.find("**") != std::string::npos) pattern.erase(pattern.find("**"), 1);
  const std::optional<Checksums>& sums = base.checksums;
  const std::string is_base =
      sums ? fmt::format(R"(weights = sum(int(numpy.memmap(file, mode="r")[::{}].sum()) for file in files)
    config = folder / "config.json"
    return weights == {} and config.is_file() and int.from_bytes(config.read_bytes(), "big") % {} == {})",
                         sums->stride, sums->weights, Checksums::kPrime, sums->config)
           : "return any(files)";
  return fmt::format(R"(
def is_base(folder):
    files = folder.glob("model*.safetensors")
    {}


def find_base(name):
    """Looks just below this folder, those above it and the home folder, and as deep as the base once lay."""
    starts = [Path.cwd(), *Path.cwd().parents[:-1], Path.home()]
    for start in sorted(starts, key=lambda start: -len(start.parts)):
        for depth in (0, 1, {} - len(start.parts)):
            for folder in start.glob("*/" * depth + name):
                if is_base(folder):
                    return str(folder)
    raise FileNotFoundError(f"No folder {{name}} near this one has the base's weights and config. Set base_path.")


base_path, revision = find_base({}), None
)",
                     is_base, base.depth, python_literal(pattern));
}

std::string locate_base(const PublishedBase& base, bool needs_files) {
  if (base.kind == PublishedBase::Kind::folder_name) return search_for(base);
  std::string code = fmt::format("base_path, revision = {}, {}\n", python_literal(base.name),
                                 python_literal(base.revision.empty() ? Json() : Json(base.revision)));
  if (base.kind == PublishedBase::Kind::hub && needs_files) {
    code += R"(wanted, offline = ["config.json", "model*.safetensors"], huggingface_hub.is_offline_mode()
base_path = huggingface_hub.snapshot_download(
    base_path, revision=revision, allow_patterns=wanted, local_files_only=offline
)
)";
  }
  return code;
}

std::string loading_code(const fs::path& folder, const PeftExport& contents, const PublishedBase& base) {
  const BaseLoading& loading = contents.loading;
  const std::string compute = compute_of(contents);
  const bool narrow = loading.fits_bf16 && (compute == "bf16" || compute == "fp8");
  std::string code = locate_base(base, loading.reads_files) +
                     fmt::format("dtype = torch.{}\n", narrow ? "bfloat16" : "float32") + loading.code;
  if (!contents.scores && fs::exists(folder / "generation_config.json"))
    code += "base.generation_config = transformers.GenerationConfig.from_pretrained(\".\")\n";
  code += "model = PeftModel.from_pretrained(base, \".\")\n";
  if (!tokenizer_files(folder).empty())
    code += "tokenizer = transformers.AutoTokenizer.from_pretrained(\".\")\n";

  const auto import_if = [&](const char* use, const char* line) {
    return code.find(use) == std::string::npos ? "" : line;
  };
  return fmt::format(
      "{}{}{}{}{}import torch\nimport transformers\nfrom peft import PeftModel\n\n{}",
      import_if("Path", "from pathlib import Path\n\n"), import_if("bnb.", "import bitsandbytes as bnb\n"),
      import_if("huggingface_hub.", "import huggingface_hub\n"), import_if("numpy.", "import numpy\n"),
      import_if("safetensors.torch.", "import safetensors.torch\n"), code);
}

// The adapter's features that vLLM or llama.cpp refuses, or silently ignores.
std::set<std::string> beyond_servers(const PeftExport& contents) {
  const AdapterConfig& adapter = contents.adapter;
  if (adapter.type != AdapterType::lora) return {"a type other than LoRA"};
  std::set<std::string> found;
  if (adapter.use_dora) found.insert("DoRA");
  if (!adapter.modules_to_save.empty()) found.insert("whole modules (`modules_to_save`)");
  if (!adapter.target_parameters.empty()) found.insert("experts or other parameters, under PEFT's names");
  if (contents.scores) found.insert("a score head");
  if (contents.encoder_decoder) found.insert("an encoder");
  for (const auto& [key, tensor] : contents.tensors) {
    if (key.ends_with(".trainable_tokens_delta")) found.insert("trained token rows");
    if (key.ends_with(".bias")) found.insert("trained biases");
    if (key.ends_with(".lora_embedding_A") || key.ends_with(".lm_head.lora_A.weight"))
      found.insert("LoRA on an embedding or the head");
  }
  return found;
}

std::string serving_advice(const PeftExport& contents) {
  const std::set<std::string> beyond = beyond_servers(contents);
  if (!beyond.empty()) {
    return fmt::format(
        "With vLLM or llama.cpp, serve the merge (`upcast merge`), not this folder. "
        "They refuse or leave out what it has: {}.\n",
        fmt::join(beyond, "; "));
  }
  std::string advice =
      "This is plain LoRA with one rank and one scale, the form that vLLM and llama.cpp's "
      "`convert_lora_to_gguf.py` read. They take the tokenizer, the chat template and the stop tokens from "
      "the base unless they are given this folder's.\n";
  if (!contents.folding.is_null() &&
      shifts_base(parse_adapter_settings(contents.folding.at("trained"), "the run"))) {
    advice += "Serve it on the base unquantised, however training held that.\n";
  } else if (contents.storage != Storage::automatic) {
    advice += fmt::format("It was trained on the base in {}.\n", choice_name(contents.storage));
  }
  return advice;
}

}  // namespace

std::string python_literal(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (value.is_structured()) {
    std::vector<std::string> items;
    for (const auto& item : value.items())
      items.push_back((value.is_object() ? python_literal(item.key()) + ": " : "") +
                      python_literal(item.value()));
    return value.is_object() ? fmt::format("{{{}}}", fmt::join(items, ", "))
                             : fmt::format("[{}]", fmt::join(items, ", "));
  }
  if (one_line(value) == one_line(value, Json::error_handler_t::ignore)) return inert_json(one_line(value));
  // Python holds the bytes of a path that is not UTF-8 as lone surrogates.
  std::string text;
  for (const unsigned char c : value.get<std::string>())
    text += fmt::format("\\u{:04x}", c < 0x80 ? c : 0xdc00 + c);
  return '"' + text + '"';
}

std::string adapter_card(const fs::path& folder, const PeftExport& contents, const PublishedBase& base) {
  // A base_model that is not a Hub id would make the Hub refuse the card.
  const bool on_hub = base.kind == PublishedBase::Kind::hub && !base.name.empty();
  std::string card = fmt::format(
      "---\n{0}library_name: peft\ntags:\n- {1}\n- upcast\n---\n\n"
      "# Adapter for {2}\n\nA PEFT adapter of type `{1}`, trained with Upcast.\n\n"
      "## Loading\n\nRun this in the adapter's folder.\n\n```python\n{3}```\n\n",
      on_hub ? "base_model: " + inert_json(one_line(base.name)) + "\n" : "",
      choice_name(contents.adapter.type), markdown_text(base.name), loading_code(folder, contents, base));

  std::string difference = contents.loading.difference;
  if (difference.empty() && compute_of(contents) == "fp8")
    difference = "training also rounded the activations to fp8";
  const bool gives_loss = difference.empty() && contents.card.contains("eval_loss");
  if (gives_loss) {
    card += "`model` gives the `eval_loss` below, to within the rounding of its products.\n\n";
  } else if (!difference.empty()) {
    card += fmt::format("This code does not reproduce the run exactly, so no loss is listed: {}.\n\n",
                        difference);
  }

  card += "## Serving\n\n" + serving_advice(contents) + "\n## Training\n\n";
  if (!contents.folding.is_null()) {
    card +=
        "These are the settings that it trained with. "
        "`adapter_config.json` has others, which give the same model.\n\n";
  }
  card += "| Setting | Value |\n|---|---|\n";
  const Json rows =
      contents.folding.is_null() ? adapter_settings(contents.adapter) : contents.folding.at("trained");
  for (const auto& row : rows.items()) {
    if (!row.value().empty()) card += table_row("adapter." + row.key(), row.value());
  }
  const auto list = [&](const char* key) {
    if (contents.card.contains(key) && !contents.card[key].empty())
      card += table_row(key, contents.card[key]);
  };
  std::ranges::for_each(kListedSettings, list);
  if (contents.card.value("optimizer.schedule", Json()) == "wsd") {
    list("optimizer.decay_steps");
    list("optimizer.decay_type");
  }
  list("steps");
  if (gives_loss) list("eval_loss");
  return card;
}

}  // namespace upcast
