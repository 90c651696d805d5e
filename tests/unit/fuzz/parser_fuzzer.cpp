// libFuzzer's entry for the parser that $UPCAST_FUZZ names. Any input must be accepted or raise InputError.
#include <cstdlib>

#include "src/checkpoint/manifest.h"
#include "src/formats/model_folder.h"
#include "src/formats/peft_folder.h"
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

// The input is the header. Random bytes would seldom begin with their own length.
void safetensors(std::string_view header) {
  const uint64_t length = header.size();
  const std::string prefix(reinterpret_cast<const char*>(&length), sizeof length);
  weights_fingerprint(SafetensorsFile(put("shard.safetensors", prefix + std::string(header) + "12345678")));
  weights_fingerprint(SafetensorsFile(put("shard.safetensors", header)));
}

void model_index(std::string_view text) {
  put("config.json", "{}");
  put("shard.safetensors",
      std::string("\x35\0\0\0\0\0\0\0", 8) + R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}1)");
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
