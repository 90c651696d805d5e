#include "src/formats/private_paths.h"

#include <algorithm>
#include <cstdlib>

#include "src/support/error.h"

namespace upcast {
namespace {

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
  if (text.find(":\\") == 1) return true;
  const char* home = std::getenv("HOME");
  if (home != nullptr && std::string_view(home).size() > 1 && text.find(home) != std::string_view::npos)
    return true;
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"/home/", "/Users/", "\\Users\\", "/root/"},
      [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

// Under a key that names a place, a relative path gives as much away.
bool is_private(std::string_view key, const Json& value) {
  if (is_path(key)) return true;
  if (!value.is_string() || value.get_ref<const std::string&>().empty()) return false;
  return ends_with_any(key, {"_path", "_file", "_dir"}) || is_path(value.get_ref<const std::string&>());
}

// There a repeated key takes its last value, and published tokenizers have some.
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
