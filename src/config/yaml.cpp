#include "src/config/yaml.h"

#include <fmt/ranges.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <set>
#include <sstream>

#include "src/support/error.h"
#include "src/support/printable.h"
#include "src/support/utf8.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxExpandedBytes = 32 << 20;

constexpr size_t kMaxPlainKeyBytes = 1000;  // YAML wants a '?' before a key of over 1024 characters

bool is_utf16(std::string_view text) {
  return text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
}

// yaml-cpp reads the escapes \_ and \N as one byte each, where UTF-8 has two.
std::string with_whole_escapes(std::string_view text) {
  std::string whole;
  while (!text.empty()) {
    const Character character = take_character(text);
    if (character.bytes == "\xa0" || character.bytes == "\x85") whole += '\xc2';
    whole += character.bytes;
  }
  return whole;
}

// PyYAML writes a newline within single quotes as an empty line, and yaml-cpp drops those that end the text.
// `written` is the source from the scalar on.
void restore_final_newlines(std::string& text, std::string_view written) {
  if (!written.starts_with('\'')) return;
  size_t end = written.find('\'', 1);
  while (end != std::string_view::npos && written.substr(end).starts_with("''"))
    end = written.find('\'', end + 2);
  const std::string_view quoted = written.substr(0, end);
  const auto breaks = std::ranges::count(quoted.substr(quoted.find_last_not_of(" \t\r\n")), '\n');
  if (breaks < 2) return;
  text.erase(text.find_last_not_of('\n') + 1);
  text.append(breaks - 1, '\n');
}

// Builds the tree from the parser's events, so that an alias counts against the size limit
// before it is expanded.
class Builder final : public YAML::EventHandler {
 public:
  Builder(std::string_view text, std::string_view source)
      : text_(is_utf16(text) ? "" : text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0)),
        source_(source),
        is_unicode_(is_utf16(text) || is_utf8(text)) {}
  YamlNode root;

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({.line = mark.line + 1}, anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& read) override {
    check_tag(mark, tag);
    std::string text = is_unicode_ ? with_whole_escapes(read) : read;
    restore_final_newlines(text, text_.substr(std::min<size_t>(mark.pos, text_.size())));
    if (!is_utf8(text)) fail(mark.line + 1, "this text is not UTF-8. Save the file as UTF-8");
    if (text.find('\0') != std::string::npos) fail(mark.line + 1, "this text holds a NUL character");
    const bool quoted = tag == "!" || tag.ends_with(":str");
    add({.kind = Kind::scalar, .text = text, .quoted = quoted, .line = mark.line + 1}, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) fail(mark.line + 1, "an alias refers to the value that contains it");
    charge(found->second, mark.line + 1, open_.size());
    YamlNode copy = found->second;
    copy.line = mark.line + 1;
    add(std::move(copy), YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    begin(Kind::list, mark, tag, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    begin(Kind::map, mark, tag, anchor);
  }
  void OnSequenceEnd() override { end(); }
  void OnMapEnd() override { end(); }

 private:
  [[noreturn]] void fail(int line, std::string_view message) const {
    throw InputError("{}:{}: {}", source_, line, message);
  }

  void check_tag(const YAML::Mark& mark, const std::string& tag) const {
    if (tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:")) {
      fail(mark.line + 1, fmt::format("the tag {} is not supported. Write the value itself", brief(tag)));
    }
  }

  void spend(size_t bytes, int line, size_t depth) {
    if (depth > kMaxDepth) fail(line, fmt::format("values nest more than {} levels deep", kMaxDepth));
    spent_ += bytes;
    if (spent_ > kMaxExpandedBytes) {
      fail(line, fmt::format("with its aliases expanded, the config is over the limit of {} MiB",
                             kMaxExpandedBytes >> 20));
    }
  }

  void charge(const YamlNode& node, int line, size_t depth) {
    spend(sizeof(YamlNode) + node.text.size() + node.key.size(), line, depth);
    for (const YamlNode& item : node.items) charge(item, line, depth + 1);
  }

  void begin(Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor) {
    check_tag(mark, tag);
    spend(0, mark.line + 1, open_.size());
    open_.emplace_back(YamlNode{.kind = kind, .line = mark.line + 1}, anchor);
  }

  void end() {
    auto [node, anchor] = std::move(open_.back());
    open_.pop_back();
    if (node.kind == Kind::map) node.items = pair_up(std::move(node.items));
    add(std::move(node), anchor);
  }

  // A map's events alternate between key and value.
  std::vector<YamlNode> pair_up(std::vector<YamlNode> events) const {
    std::vector<YamlNode> members;
    std::vector<YamlNode> merged;
    std::map<std::string, int> lines;
    for (size_t i = 0; i + 1 < events.size(); i += 2) {
      const YamlNode& key = events[i];
      YamlNode& value = events[i + 1];
      if (key.kind != Kind::scalar) fail(key.line, "a key must be text, not " + key.describe());
      if (const auto [first, fresh] = lines.emplace(key.text, key.line); !fresh) {
        fail(key.line, fmt::format("the key {} is repeated: it is on line {} too. Keep one of them",
                                   key.describe(), first->second));
      }
      value.key = key.text;
      value.line = key.line;
      if (key.text != "<<" || key.quoted) {
        members.push_back(std::move(value));
      } else if (value.kind == Kind::list) {
        merged = std::move(value.items);
      } else {
        merged.push_back(std::move(value));
      }
    }
    for (YamlNode& map : merged) {
      if (map.kind != Kind::map) fail(map.line, "'<<' merges maps, not " + map.describe());
      for (YamlNode& member : map.items) {
        if (lines.emplace(member.key, member.line).second) members.push_back(std::move(member));
      }
    }
    return members;
  }

  void add(YamlNode node, YAML::anchor_t anchor) {
    spend(sizeof(YamlNode) + node.text.size(), node.line, open_.size());
    if (anchor != YAML::NullAnchor) {
      charge(node, node.line, 0);
      anchors_[anchor] = node;
    }
    if (!open_.empty()) {
      open_.back().first.items.push_back(std::move(node));
    } else if (node.kind != Kind::null) {
      if (root.kind != Kind::null) fail(node.line, "a second YAML document starts here. Keep only one");
      root = std::move(node);
    }
  }

  std::string_view text_;  // the source, as YAML::Mark positions index it; empty for UTF-16
  std::string_view source_;
  bool is_unicode_;  // if not, an invalid byte may come from the file rather than from an escape
  std::vector<std::pair<YamlNode, YAML::anchor_t>> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  size_t spent_ = 0;
};

// yaml-cpp lets the end of the input close a quotation, which swallows every line after a stray quote. It
// does refuse an end-of-document marker there, so one is added, in the text's own encoding.
std::string with_end_marker(std::string_view text) {
  std::string marked(text);
  const bool little_endian = text.starts_with("\xff\xfe");
  const bool big_endian = text.starts_with("\xfe\xff");
  // yaml-cpp does not treat a lone carriage return as a line ending, so convert those.
  for (size_t i = 0; i < marked.size() && !little_endian && !big_endian; ++i) {
    if (marked[i] == '\r' && marked[i + 1] != '\n') marked[i] = '\n';
  }
  for (const char c : std::string_view("\n...\n")) {
    if (big_endian) marked += '\0';
    marked += c;
    if (little_endian) marked += '\0';
  }
  return marked;
}

std::string explain(const YAML::Exception& error, std::string_view text) {
  if (error.msg == YAML::ErrorMsg::DOC_IN_SCALAR) return "a quotation is never closed";
  if (error.msg == YAML::ErrorMsg::UNKNOWN_ANCHOR) return "unknown alias. Quote a value that starts with '*'";
  if (error.msg.starts_with(YAML::ErrorMsg::INVALID_UNICODE)) {
    return error.msg + ". YAML has no surrogate pairs: write the character itself";
  }
  if (text.find("\n\t") != std::string_view::npos) return error.msg + ". Indent with spaces, not tabs";
  if (text.find("\u00a0") != std::string_view::npos) {
    return error.msg + ". The file has no-break spaces, as text from a web page may: make them plain spaces";
  }
  if (text.starts_with("```")) return error.msg + ". Remove the Markdown fence around it";
  if (error.msg.starts_with(YAML::ErrorMsg::INVALID_ESCAPE)) {
    return error.msg + ". Put text with backslashes in single quotes";
  }
  return error.msg + ". Check the indentation, brackets and colons here and on the line above";
}

bool reads_as_itself(const std::string& text) {
  static const std::set<std::string> keywords = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"};
  const auto is_lower = [](unsigned char c) { return std::islower(c) != 0 || c == '/'; };
  const auto is_simple = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-./").find(static_cast<char>(c)) != std::string_view::npos;
  };
  std::string lowered = text;
  for (char& c : lowered) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return !text.empty() && is_lower(text[0]) && std::ranges::all_of(text, is_simple) &&
         !keywords.contains(lowered);
}

std::string key_text(const std::string& key) {
  const std::string text = yaml_text(key);
  return text.size() > kMaxPlainKeyBytes ? "? " + text + " : " : text + ": ";
}

}  // namespace

std::string YamlNode::describe() const {
  if (kind == Kind::null) return "nothing";
  if (kind == Kind::list) return fmt::format("a list of {}", items.size());
  if (kind == Kind::map) return "a map";
  const std::string json = brief(text);
  return "'" + json.substr(1, json.size() - (json.ends_with('"') ? 2 : 1)) + "'";
}

YamlNode parse_yaml(std::string_view text, std::string_view source) {
  std::istringstream stream(with_end_marker(text));
  Builder builder(text, source);
  try {
    YAML::Parser parser(stream);
    // On some malformed input, such as a leading comma, the parser yields empty documents for ever.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents > 8) throw InputError("{}:1: this is not valid YAML. Look for a stray comma", source);
    }
  } catch (const YAML::Exception& error) {
    const int64_t lines = std::ranges::count(text, '\n') + (text.ends_with('\n') ? 0 : 1);
    throw InputError("{}:{}: this is not valid YAML: {}", source,
                     std::clamp<int64_t>(error.mark.line + 1, 1, lines), explain(error, text));
  }
  return std::move(builder.root);
}

YamlNode yaml_from_json(const Json& value) {
  if (value.is_null()) return {};
  if (value.is_string()) return {.kind = Kind::scalar, .text = value.get<std::string>(), .quoted = true};
  if (value.is_number_float() && !std::isfinite(value.get<double>()))
    return {.kind = Kind::scalar, .text = fmt::to_string(value.get<double>())};
  if (!value.is_structured()) return {.kind = Kind::scalar, .text = value.dump()};
  YamlNode node{.kind = value.is_array() ? Kind::list : Kind::map};
  for (const auto& member : value.items()) {
    node.items.push_back(yaml_from_json(member.value()));
    if (value.is_object()) node.items.back().key = member.key();
  }
  return node;
}

std::string yaml_text(const Json& value) {
  if (value.is_structured()) {
    std::vector<std::string> items;
    for (const auto& member : value.items()) {
      items.push_back((value.is_object() ? key_text(member.key()) : "") + yaml_text(member.value()));
    }
    const std::string joined = fmt::to_string(fmt::join(items, ", "));
    return value.is_object() ? "{" + joined + "}" : "[" + joined + "]";
  }
  if (value.is_string() && reads_as_itself(value.get<std::string>())) return value.get<std::string>();
  std::string text = printable_json(value.dump(-1, ' ', false, Json::error_handler_t::replace));
  // YAML 1.1 reads 1e-08 as a string, so write 1.0e-08.
  if (value.is_number_float() && text.find('.') == std::string::npos && text.find('e') != std::string::npos) {
    text.insert(text.find('e'), ".0");
  }
  return text;
}

}  // namespace upcast
