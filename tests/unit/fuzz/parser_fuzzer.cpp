// libFuzzer's entry for the parser that $UPCAST_FUZZ names. Any input must be accepted or raise InputError.
#include <cstdlib>

#include "src/checkpoint/manifest.h"
#include "src/formats/model_folder.h"
#include "src/peft/peft_folder.h"
#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

// In the working directory, which `run` makes for the purpose.
fs::path put(const char* name, std::string_view bytes) {
  File::create(name).write(0, std::as_bytes(std::span(bytes)));
  return name;
}

void config(std::string_view text) {
  const std::string resolved = config_yaml(load_config(put("config.yaml", text), {}));
  try {
    if (config_yaml(load_config(put("config.yaml", resolved), {})) == resolved) return;
  } catch (const InputError& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  throw std::logic_error("a resolved config does not load as itself:\n" + resolved);
}

// A safetensors file with eight bytes of data.
fs::path put_shard(std::string_view header) {
  const uint64_t length = header.size();
  const std::string_view prefix(reinterpret_cast<const char*>(&length), sizeof length);
  return put("shard.safetensors", fmt::format("{}{}12345678", prefix, header));
}

// Random bytes would seldom begin with their own length, so what looks like a header is given one.
void safetensors(std::string_view bytes) {
  weights_fingerprint(
      SafetensorsFile(bytes.starts_with('{') ? put_shard(bytes) : put("shard.safetensors", bytes)));
}

void model_index(std::string_view text) {
  put("config.json", "{}");
  put_shard(R"({"a":{"dtype":"U8","shape":[8],"data_offsets":[0,8]}})");
  put("model.safetensors.index.json", text);
  weights_fingerprint(ModelFolder("."));
}

void adapter_config(std::string_view text) {
  put("adapter_config.json", text);
  read_peft_config(".");
}

// The checksum is added, or nothing would get past it.
void manifest(std::string_view text) {
  parse_manifest(fmt::format("{}  \"checksum\": \"{}\"\n}}\n", text, hash_hex(text)), ".");
}

}  // namespace
}  // namespace upcast

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace upcast;
  static const std::map<std::string, void (*)(std::string_view)> parsers = {
      {"config", config},
      {"safetensors", safetensors},
      {"model_index", model_index},
      {"adapter_config", adapter_config},
      {"manifest", manifest}};
  const char* chosen = std::getenv("UPCAST_FUZZ");
  try {
    parsers.at(chosen == nullptr ? "config" : chosen)({data, size});
  } catch (const InputError&) {
    return 0;  // a refusal is a right answer
  }
  return 0;
}
