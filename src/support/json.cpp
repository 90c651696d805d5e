#include "src/support/json.h"

#include <cmath>
#include <limits>
#include <optional>
#include <set>
#include <vector>

#include "src/support/error.h"
#include "src/support/files.h"

namespace upcast {
namespace {

constexpr size_t kMaxDepth = 64;
constexpr int64_t kMaxValues = 4'000'000;
constexpr const char* kFloatTag = "__float__";

// Python writes Infinity, -Infinity and NaN bare, which is not JSON. This rewrites them in transformers'
// form, such as {"__float__": "NaN"}.
std::string tag_bare_floats(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string && c == '\\' && i + 1 < text.size()) {
      out += text.substr(i++, 2);
      continue;
    }
    if (c == '"') in_string = !in_string;
    std::string_view bare;
    if (!in_string && (c == '-' || c == 'I' || c == 'N')) {
      for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
        if (text.substr(i).starts_with(word)) bare = word;
      }
    }
    if (bare.empty()) {
      out += c;
    } else {
      out += fmt::format(R"({{"{}":"{}"}})", kFloatTag, bare);
      i += bare.size() - 1;
    }
  }
  return out;
}

std::optional<double> tagged_float(const Json& value) {
  if (!value.is_object() || value.size() != 1 || !value.contains(kFloatTag)) return std::nullopt;
  const Json& word = value.front();
  if (word == "Infinity") return std::numeric_limits<double>::infinity();
  if (word == "-Infinity") return -std::numeric_limits<double>::infinity();
  if (word == "NaN") return std::numeric_limits<double>::quiet_NaN();
  return std::nullopt;
}

void tag_floats(Json& value) {
  if (value.is_structured()) {
    for (Json& item : value) tag_floats(item);
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    const double number = value.get<double>();
    value = Json::object({{kFloatTag, std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity"}});
  }
}

// The library's own builder keeps the last of repeated keys, has no limits, and takes quadratic time over an
// ordered object.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(std::string_view source) : source_(source), open_(1) {}
  Json result() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t&) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t&) override { return false; }
  bool start_array(size_t) override { return begin(); }
  bool start_object(size_t) override { return begin(); }

  bool key(string_t& name) override {
    if (!open_.back().seen.insert(name).second) {
      throw InputError("{}: the key {} appears twice in one object", source_, brief(name));
    }
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() override {
    Json array = std::move(open_.back().values);
    open_.pop_back();
    return add(std::move(array));
  }

  bool end_object() override {
    Level& level = open_.back();
    Json object = Json::object();
    auto& members = object.get_ref<Json::object_t&>();
    members.reserve(level.keys.size());
    for (size_t i = 0; i < level.keys.size(); ++i) {
      members.emplace_back(std::move(level.keys[i]), std::move(level.values[i]));
    }
    open_.pop_back();
    if (const auto number = tagged_float(object)) return add(*number);
    return add(std::move(object));
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);  // the library's error code
    message = message.substr(0, message.find("; last read"));
    throw InputError("{} is not valid JSON: {}", source_, message.substr(0, 200));
  }

 private:
  struct Level {
    std::vector<std::string> keys;
    std::set<std::string> seen;
    Json::array_t values;
  };

  bool begin() {
    if (open_.size() > kMaxDepth) throw InputError("{} nests more than {} levels deep", source_, kMaxDepth);
    open_.emplace_back();
    return true;
  }

  bool add(Json value) {
    if (++count_ > kMaxValues) throw InputError("{} holds more than {} values", source_, kMaxValues);
    open_.back().values.push_back(std::move(value));
    return true;
  }

  std::string_view source_;
  std::vector<Level> open_;
  int64_t count_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw InputError("{} is in UTF-16. Save it as UTF-8", source);
  }
  Builder builder(source);
  Json::sax_parse(tag_bare_floats(text), &builder);
  return builder.result();
}

Json read_json(const fs::path& path, int64_t max_bytes) {
  const std::string text = read_file(path, max_bytes);
  refuse_lfs_pointer(path, text);
  Json value = parse_json(text, path.string());
  if (!value.is_object()) throw InputError("{} must hold a JSON object, not {}", path.string(), brief(value));
  return value;
}

void append_member(Json& object, std::string key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(std::move(key), std::move(value));
}

std::string json_text(const Json& value) {
  Json tagged = value;
  tag_floats(tagged);
  return tagged.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string brief(const Json& value) {
  constexpr size_t kLength = 120;
  std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (text.size() <= kLength) return text;
  size_t end = kLength;
  while ((text[end] & 0xc0) == 0x80) --end;  // not within a character
  return text.substr(0, end) + "...";
}

}  // namespace upcast
