#include "src/formats/private_paths.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "src/support/error.h"

namespace upcast {
namespace {

struct Identity {
  std::vector<fs::path> homes = {"/home", "/Users", "/root"};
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

bool ends_with_any(std::string_view text, std::initializer_list<std::string_view> ends) {
  return std::ranges::any_of(ends, [&](std::string_view end) { return text.ends_with(end); });
}

bool holds_model_text(std::string_view key) {
  return ends_with_any(key, {"_token", "_tokens", "added_tokens_decoder", "chat_template", "stop_strings",
                             "response_schema", "response_template"});
}

bool is_path(std::string_view text) {
  for (const std::string_view start : {"~/", "./", "../", "file:/", "\\\\"}) {
    if (text.starts_with(start)) return true;
  }
  if (text.starts_with('/') && text.find('/', 2) != std::string_view::npos) return true;
  if (text.find(":\\") == 1 || text.find("\\Users\\") != std::string_view::npos) return true;
  // A word without a slash may be a model's type, even if it is the user's name too.
  return text.find('/') != std::string_view::npos && gives_away_user(std::string(text));
}

// Under a key that ends in _path, _file or _dir, any string counts as private, even a relative path.
bool is_private(std::string_view key, const Json& value) {
  if (is_path(key)) return true;
  if (!value.is_string() || value.get_ref<const std::string&>().empty()) return false;
  return ends_with_any(key, {"_path", "_file", "_dir"}) || is_path(value.get_ref<const std::string&>());
}

// Accepts repeated keys, which some published tokenizers have. As in Python, the last value wins.
Json parse_as_python_does(const std::string& text, const fs::path& file) {
  try {
    return parse_json(text, file.string());
  } catch (const InputError&) {
    constexpr int kDeepest = 64;
    bool too_deep = false;
    const auto keep = [&](int depth, Json::parse_event_t, Json&) { return !(too_deep |= depth > kDeepest); };
    Json settings = Json::parse(text, keep, /*allow_exceptions=*/false);
    if (settings.is_discarded() || too_deep) throw;
    return settings;
  }
}

}  // namespace

// A name of one or two letters is part of too many words, so it counts only where it stands apart.
std::string without_user_names(std::string text) {
  const Identity identity = current_identity();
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

bool gives_away_user(const std::string& path) {
  const auto holds_home = [&](const fs::path& home) {
    return (path + "/").find((home / "").string()) != std::string::npos ||
           (path.starts_with('/') && is_within(path, home));
  };
  return without_user_names(path) != path || std::ranges::any_of(current_identity().homes, holds_home);
}

Json without_private_paths(const Json& settings) {
  if (!settings.is_structured()) return settings;
  Json kept(settings.type());
  for (const auto& member : settings.items()) {
    if (settings.is_array()) {
      if (!is_private("", member.value())) kept.push_back(without_private_paths(member.value()));
    } else if (holds_model_text(member.key())) {
      append_member(kept, member.key(), member.value());
    } else if (!is_private(member.key(), member.value())) {
      append_member(kept, member.key(), without_private_paths(member.value()));
    }
  }
  return kept;
}

std::string read_without_private_paths(const fs::path& file) {
  constexpr int64_t kMostBytes = int64_t{256} << 20;
  std::string text = read_file(file, kMostBytes);
  const Json settings = parse_as_python_does(text, file);
  const Json kept = without_private_paths(settings);
  if (kept.dump() == settings.dump()) return text;
  return json_text(kept);
}

void copy_without_private_paths(const fs::path& from, const fs::path& to) {
  write_file(to, read_without_private_paths(from));
}

}  // namespace upcast
