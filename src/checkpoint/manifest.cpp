#include "src/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

constexpr int kFormatVersion = CheckpointState::kFormatVersion;
constexpr std::string_view kChecksumKey = "  \"checksum\": ";

std::string last_lines(std::string_view before) {
  return fmt::format("{}\"{}\"\n}}\n", kChecksumKey, hash_hex(before));
}

std::vector<Manifest::Slice> parse_slices(const Json& list, const TensorInfo& tensor, int64_t ranks,
                                          const std::string& source) {
  std::vector<Manifest::Slice> slices;
  int64_t end = 0;
  bool tiled = true;
  for (const Json& entry : list) {
    const Manifest::Slice slice{entry.at("rank").get<int64_t>(), entry.at("offset").get<int64_t>(),
                                entry.at("count").get<int64_t>()};
    tiled = tiled && slice.rank >= 0 && slice.rank < ranks && slice.offset == end && slice.count > 0 &&
            slice.count <= tensor.elements() - end;
    if (tiled) end += slice.count;
    slices.push_back(slice);
  }
  if (!tiled || end != tensor.elements()) {
    throw InputError("{}: the slices of {} do not cover it exactly", source, brief(tensor.name));
  }
  return slices;
}

Manifest from_json(const Json& json, const std::string& source) {
  Manifest manifest;
  CheckpointState& state = manifest.state;
  state.step = json.at("step").get<int64_t>();
  if (!json.at("eval_loss").is_null()) state.eval_loss = json["eval_loss"].get<double>();
  state.settings = json.at("settings").get_ref<const Json::object_t&>();
  state.fingerprints = json.at("fingerprints").get<Fingerprints>();
  state.trainer = json.at("trainer");
  state.resolved = json.value("resolved", Json::object());
  state.format_version = json.at("format_version");
  for (const Json& file : json.at("files")) {
    manifest.files.push_back({file.at("bytes").get<int64_t>(), file.at("checksum").get<std::string>()});
  }
  for (const auto& [name, entry] : json.at("tensors").get_ref<const Json::object_t&>()) {
    if (!manifest.tensors.empty() && name < manifest.tensors.back().name) {
      throw InputError("{}: the tensors are not in the order of their names", source);
    }
    const TensorInfo& tensor = manifest.tensors.emplace_back(parse_tensor_info(name, entry, source));
    manifest.slices.push_back(parse_slices(entry.at("slices"), tensor, std::ssize(manifest.files), source));
  }
  return manifest;
}

}  // namespace

std::string manifest_text(const Manifest& manifest) {
  Json files = Json::array();
  for (const Manifest::RankFile& file : manifest.files) {
    files.push_back(
        {{"name", rank_file_name(std::ssize(files))}, {"bytes", file.bytes}, {"checksum", file.checksum}});
  }
  Json tensors = Json::object();
  for (size_t i = 0; i < manifest.tensors.size(); ++i) {
    const TensorInfo& tensor = manifest.tensors[i];
    Json slices = Json::array();
    for (const auto& [rank, offset, count] : manifest.slices[i]) {
      slices.push_back({{"rank", rank}, {"offset", offset}, {"count", count}});
    }
    append_member(tensors, tensor.name,
                  {{"dtype", dtype_name(tensor.dtype)}, {"shape", tensor.shape}, {"slices", slices}});
  }
  const CheckpointState& state = manifest.state;
  const bool has_loss = state.eval_loss && std::isfinite(*state.eval_loss);
  std::string text = json_text({{"format_version", kFormatVersion},
                                {"step", state.step},
                                {"eval_loss", has_loss ? Json(*state.eval_loss) : Json()},
                                {"trainer", state.trainer},
                                {"fingerprints", state.fingerprints},
                                {"settings", state.settings},
                                {"resolved", state.resolved},
                                {"files", files},
                                {"tensors", tensors},
                                {"checksum", ""}});
  text.resize(text.rfind(kChecksumKey));
  return text + last_lines(text);
}

std::string read_manifest_text(const fs::path& checkpoint) {
  return read_file(checkpoint / kManifestFile, int64_t{128} << 20);
}

bool is_intact(std::string_view text) {
  const size_t at = text.rfind(kChecksumKey);
  return at != std::string_view::npos && text.substr(at) == last_lines(text.substr(0, at));
}

Manifest parse_manifest(std::string_view text, const fs::path& checkpoint) {
  const std::string source = (checkpoint / kManifestFile).string();
  const Json json = parse_json(text, source);
  try {
    if (const Json& version = json.at("format_version"); version < 1 || version > kFormatVersion) {
      throw InputError("{} has format version {}, and this Upcast reads up to version {}. Use a newer Upcast",
                       source, brief(json["format_version"]), kFormatVersion);
    }
    if (!is_intact(text))
      throw InputError("{} does not match its checksum: it is damaged or was edited", source);
    return from_json(json, source);
  } catch (const Json::exception& error) {
    throw InputError("{} is not a checkpoint's manifest: {}", source, error.what());
  }
}

CheckpointState read_state(const fs::path& checkpoint) {
  return parse_manifest(read_manifest_text(checkpoint), checkpoint).state;
}

std::string rank_file_name(int64_t rank) {
  return fmt::format("rank-{:05}.h5", rank);
}

fs::path checkpoints_folder(const fs::path& output) {
  return output / "checkpoints";
}

fs::path checkpoint_folder(const fs::path& output, int64_t step) {
  return checkpoints_folder(output) / fmt::format("step-{:08}", step);
}

std::vector<ListedCheckpoint> list_checkpoints(const fs::path& output) {
  std::error_code error;
  const fs::directory_iterator entries(checkpoints_folder(output), error);
  // A folder that cannot be listed must not pass for an empty one: the run would start again.
  if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
    throw InputError("cannot read {}: {}", checkpoints_folder(output).string(), error.message());
  }
  constexpr std::string_view kPrefix = "step-";
  std::map<int64_t, fs::path> folders;
  for (const auto& entry : entries) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kPrefix)) continue;
    int64_t step = 0;
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    const std::string proper = checkpoint_folder(output, step).filename().string();
    if (name == proper) folders[step] = entry.path();
    // What DraftFolder leaves if it is killed while it replaces a checkpoint.
    if (name.starts_with(proper + ".replaced-")) folders.emplace(step, entry.path());
  }
  std::vector<ListedCheckpoint> listed;
  listed.reserve(folders.size());
  for (const auto& [step, folder] : folders) listed.push_back({step, folder});
  return listed;
}

fs::path set_checkpoint_aside(const fs::path& checkpoint) {
  fs::path place =
      checkpoint.parent_path() / "set-aside" / (checkpoint.filename().string() + "-" + unique_token());
  make_folders(place.parent_path());
  rename_durably(checkpoint, place);
  return place;
}

}  // namespace upcast
