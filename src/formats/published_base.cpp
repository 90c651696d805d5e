#include "src/formats/published_base.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <vector>

#include "src/support/files.h"

namespace upcast {
namespace {

struct Identity {
  std::vector<fs::path> homes = {"/home", "/Users"};
  std::vector<std::string> names;
};

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

Identity current_identity() {
  Identity identity;
  const auto add_home = [&](const char* home) {
    if (home && fs::path(home).is_absolute() && fs::path(home).has_relative_path())
      identity.homes.emplace_back(home);
  };
  const auto add_name = [&](const char* name) {
    if (name && *name) identity.names.push_back(lower_case(name));
  };
  add_home(std::getenv("HOME"));
  for (const char* variable : {"USER", "LOGNAME", "SUDO_USER"}) add_name(std::getenv(variable));
  if (const passwd* account = getpwuid(getuid())) {
    add_home(account->pw_dir);
    add_name(account->pw_name);
  }
  return identity;
}

// A name of one or two letters is part of too many words, so it counts only where it stands apart.
std::string without_names(std::string text, const Identity& identity) {
  for (const std::string& name : identity.names) {
    for (size_t at = 0; (at = lower_case(text).find(name, at)) != std::string::npos; ++at) {
      const auto is_letter = [&](size_t i) {
        return i < text.size() && std::isalpha(static_cast<unsigned char>(text[i]));
      };
      if (name.size() > 2 || !(is_letter(at - 1) || is_letter(at + name.size())))
        text.replace(at, name.size(), "*");
    }
  }
  return text;
}

bool fits_hub(const std::string& text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) || c == '-' || c == '_' || c == '.';
  });
}

// CACHE/models--OWNER--NAME/snapshots/COMMIT
std::optional<PublishedBase> as_snapshot(const fs::path& folder) {
  constexpr std::string_view kPrefix = "models--";
  std::string id = folder.parent_path().parent_path().filename();
  if (folder.parent_path().filename() != "snapshots" || !id.starts_with(kPrefix) || !fits_hub(id) ||
      !fits_hub(folder.filename())) {
    return std::nullopt;
  }
  id.erase(0, kPrefix.size());
  if (const size_t slash = id.find("--"); slash != std::string::npos) id.replace(slash, 2, "/");
  return PublishedBase{PublishedBase::Kind::hub, id, folder.filename()};
}

std::optional<SampleSum> sample_weights(const fs::path& folder) {
  constexpr int64_t kSamples = 4096;
  std::vector<fs::path> files;
  int64_t total = 0;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with("model") || !name.ends_with(".safetensors") || !entry.is_regular_file()) continue;
    files.push_back(entry.path());
    total += static_cast<int64_t>(entry.file_size());
  }
  if (files.empty()) return std::nullopt;

  SampleSum samples{.stride = (total / kSamples) | 1};  // odd, to meet every byte of a value in turn
  for (const fs::path& path : files) {
    const File file = File::open(path);
    for (int64_t offset = 0, size = file.size(); offset < size; offset += samples.stride) {
      std::byte byte{};
      file.read(offset, {&byte, 1});
      samples.sum += std::to_integer<int64_t>(byte);
    }
  }
  return samples;
}

}  // namespace

PublishedBase publish_base(const std::string& model, const std::string& revision) {
  using enum PublishedBase::Kind;
  fs::path folder = fs::path(model).lexically_normal();
  if (!folder.is_absolute()) return {hub, model, revision};
  if (!folder.has_filename()) folder = folder.parent_path();
  std::error_code ignored;
  for (const fs::path& spelling : {folder, fs::weakly_canonical(folder, ignored)}) {
    if (auto snapshot = as_snapshot(spelling)) return *snapshot;
  }

  const Identity identity = current_identity();
  const bool in_a_home = std::ranges::any_of(identity.homes, [&](const fs::path& home) {
    // A link in the home folder may lead out of it, and then only the spelling shows where it lies.
    return is_within(folder, home) || folder.string().starts_with((home.lexically_normal() / "").string());
  });
  if (!in_a_home && without_names(folder, identity) == folder.string()) return {path, folder};
  return {folder_name, without_names(folder.filename(), identity), "",
          std::distance(folder.begin(), folder.end()) - 1, sample_weights(folder)};
}

}  // namespace upcast
