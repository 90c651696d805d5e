#include "src/config/fields.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "src/config/limits.h"
#include "src/config/shapes.h"
#include "src/support/error.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;
using fields::shaped;
using std::chrono::milliseconds;

template <class T, class U>
bool assign(T& target, std::optional<U> value) {
  if (value) target = std::move(*value);
  return value.has_value();
}

template <class T, class Read>
bool assign_list(std::vector<T>& target, const Given& given, Read read) {
  target.clear();
  return std::ranges::all_of(given.items(),
                             [&](const Given& item) { return assign(target.emplace_back(), read(item)); });
}

template <class T>
void make_set(std::vector<T>& items) {
  std::ranges::sort(items);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

bool assign_indices(std::vector<int64_t>& target, const Given& given) {
  return assign_list(target, given, [](const Given& item) { return item.integer(0); });
}

std::optional<double> in_range(const Given& given, fields::Range range) {
  const auto value = given.number();
  if (!value || *value < 0) return std::nullopt;
  if (range == fields::Range::positive && *value == 0) return std::nullopt;
  // The kernels hold these in fp32, where a value just below 1 would round to 1.
  if (range == fields::Range::below_one && static_cast<float>(std::min(*value, 1.0)) == 1)
    return std::nullopt;
  return value;
}

Json shape_of(fields::Range range) {
  Json bounds = {{range == fields::Range::positive ? "exclusiveMinimum" : "minimum", 0}};
  if (range == fields::Range::below_one) bounds["exclusiveMaximum"] = 1;
  return shapes::number(bounds);
}

constexpr std::pair<std::string_view, int64_t> kTimeUnits[] = {
    {"d", 86'400'000}, {"h", 3'600'000}, {"m", 60'000}, {"s", 1000}, {"ms", 1}};
constexpr const char* kDurationType = "a duration such as 90s, 10m or 3h50m";

std::optional<milliseconds> parse_duration(const Given& given) {
  std::string text = given.node.text + (given.number() ? "s" : "");
  std::erase(text, ' ');
  double total = 0;
  for (size_t start = 0; start < text.size();) {
    const size_t letters = std::min(text.find_first_not_of("0123456789.", start), text.size());
    const size_t end = std::min(text.find_first_of("0123456789.", letters), text.size());
    const auto amount = parse_number<double>(text.substr(start, letters - start));
    const auto* unit = std::ranges::find(kTimeUnits, text.substr(letters, end - letters),
                                         &std::pair<std::string_view, int64_t>::first);
    if (!amount || unit == std::end(kTimeUnits)) return std::nullopt;
    total += *amount * static_cast<double>(unit->second);
    start = end;
  }
  // Clocks overflow after some centuries.
  if (total > 1e12) throw InputError("{} is over the limit of 31 years", given.node.describe());
  if (total < 1) return std::nullopt;
  return milliseconds(std::llround(total));
}

Json duration_shape() {
  return shapes::any_of(
      {shapes::matching("^([0-9.]+ *(d|h|m|s|ms) *)+$"), shape_of(fields::Range::positive)});
}

Json duration_json(milliseconds duration) {
  std::string text;
  int64_t rest = duration.count();
  for (const auto& [unit, length] : kTimeUnits) {
    if (rest >= length) text += fmt::format("{}{}", rest / length, unit);
    rest %= length;
  }
  return text;
}

// Converts YAML to JSON. An unquoted scalar becomes a boolean or a number if it parses as one.
Json typed(const Given& given) {
  const YamlNode& node = given.node;
  if (node.kind == Kind::null) return nullptr;
  if (node.kind == Kind::scalar) {
    if (node.quoted) return node.text;
    if (const auto truth = given.boolean()) return *truth;
    if (const auto whole = parse_number<int64_t>(node.text)) return *whole;
    return given.number() ? Json(*given.number()) : Json(node.text);
  }
  Json::object_t members;
  Json::array_t items;
  for (const YamlNode& item : node.items) {
    if (node.kind == Kind::map) members.emplace_back(item.key, typed({item, given.base}));
    if (node.kind == Kind::list) items.push_back(typed({item, given.base}));
  }
  return node.kind == Kind::map ? Json(std::move(members)) : Json(std::move(items));
}

std::optional<NewToken> new_token(const Given& given) {
  NewToken entry{given.node.text};
  if (given.node.kind == Kind::map) {
    for (const YamlNode& item : given.node.items) {
      if (item.key != "token" && item.key != "like") return std::nullopt;
      if (!assign(item.key == "token" ? entry.token : entry.like, Given{item, given.base}.text()))
        return std::nullopt;
    }
  }
  return entry.token.empty() ? std::nullopt : std::optional(entry);
}

Field map_field(Json shape, std::string type, Field::Get get, Field::Set set) {
  Field field = shaped(std::move(shape), std::move(type), std::move(get), std::move(set));
  field.is_map = true;
  return field;
}

template <class T, class Read>
Field pattern(std::vector<std::pair<std::string, T>>& value, const std::string& of, const Json& each,
              Read read) {
  return map_field(
      shapes::map_of(each), "a map from regular expressions to " + of,
      [&] {
        Json::object_t map;
        for (const auto& [key, number] : value) map.emplace_back(key, number_json(number));
        return Json(std::move(map));
      },
      [&value, read](const Given& given) {
        value.clear();
        if (given.node.kind != Kind::map) return false;
        return std::ranges::all_of(given.node.items, [&](const YamlNode& item) {
          return assign(value.emplace_back(item.key, T{}).second, read(Given{item, given.base}));
        });
      });
}

template <class Enum>
Field choices(std::vector<Enum>& value) {
  const std::vector<std::string> words(kWords<Enum>.begin(), kWords<Enum>.end());
  const auto read = [words](const Given& item) -> std::optional<Enum> {
    const auto found = std::ranges::find_if(words, [&](const std::string& word) { return item.is(word); });
    if (found == words.end()) return std::nullopt;
    return static_cast<Enum>(found - words.begin());
  };
  return shaped(
      shapes::one_or_list_of(shapes::words(words)),
      fmt::format("one or a list of {}", fmt::join(words, ", ")),
      [&] {
        Json names = Json::array();
        for (const Enum item : value) names.push_back(choice_name(item));
        return names;
      },
      [&value, read](const Given& given) { return assign_list(value, given, read); }, words);
}

}  // namespace

namespace fields {

Field shaped(Json shape, std::string type, Field::Get get, Field::Set set, std::vector<std::string> words) {
  return {.type = std::move(type),
          .get = std::move(get),
          .set = std::move(set),
          .words = std::move(words),
          .shape = std::move(shape)};
}

Field boolean(bool& value) {
  return shaped(
      shapes::boolean(), "true or false", [&] { return Json(value); },
      [&](const Given& given) { return assign(value, given.boolean()); });
}

Field boolean_or_auto(std::optional<bool>& value) {
  return shaped(
      shapes::any_of({shapes::words({"auto"}), shapes::boolean()}), "auto, true or false",
      [&] { return value ? Json(*value) : Json("auto"); },
      [&](const Given& given) { return (value = given.boolean()).has_value() || given.is("auto"); });
}

Field integer(int64_t& value, int64_t minimum, int64_t maximum) {
  const bool is_bounded = maximum < std::numeric_limits<int32_t>::max();
  return shaped(
      shapes::integer(minimum, maximum),
      is_bounded ? fmt::format("a whole number from {} to {}", minimum, maximum)
                 : fmt::format("a whole number, {} or more", minimum),
      [&] { return Json(value); },
      [=, &value](const Given& given) { return assign(value, given.integer(minimum, maximum)); });
}

Field count(std::optional<int64_t>& value, const std::string& word) {
  return shaped(
      word.empty() ? shapes::integer(1) : shapes::any_of({shapes::words({word}), shapes::integer(1)}),
      word + (word.empty() ? "" : ", or ") + "a whole number, 1 or more",
      [=, &value] { return value          ? Json(*value)
                           : word.empty() ? Json()
                                          : Json(word); },
      [=, &value](const Given& given) { return (value = given.integer(1)) || given.is(word); });
}

Field number(double& value, Range range) {
  constexpr const char* kTypes[] = {"a number, 0 or more", "a number above 0", "a number from 0 to below 1"};
  return shaped(
      shape_of(range), kTypes[static_cast<int>(range)], [&] { return number_json(value); },
      [=, &value](const Given& given) { return assign(value, in_range(given, range)); });
}

Field numbers(std::vector<double>& value) {
  return shaped(
      shapes::one_or_list_of(shapes::number()), "a list of numbers", [&] { return Json(value); },
      [&](const Given& given) { return assign_list(value, given, std::mem_fn(&Given::number)); });
}

Field steps(double& value, Range range) {
  Field field = number(value, range);
  field.type = "a whole number, or a fraction below 1";
  field.shape["exclusiveMaximum"] = 1;
  field.shape = shapes::any_of({shapes::integer(1), field.shape});
  field.set = [&value, set = field.set](const Given& given) {
    return set(given) && (value < 1 || is_whole(value));
  };
  return at_most(field, std::numeric_limits<int32_t>::max());
}

Field steps(std::optional<double>& value) {
  double unused = 0;
  Field field = steps(unused, Range::positive);
  field.get = [&] { return value ? number_json(*value) : Json(); };
  field.set = [&](const Given& given) { return steps(value.emplace(), Range::positive).set(given); };
  return field;
}

Field limit(double& value) {
  Field field = number(value, Range::not_negative);
  field.takes_null = true;
  field.set = [&value, set = field.set](const Given& given) {
    value = 0;
    return given.node.kind == Kind::null || set(given);
  };
  return field;
}

Field betas(std::pair<double, double>& value) {
  Json two = shapes::list_of(shape_of(Range::below_one));
  two.update({{"minItems", 2}, {"maxItems", 2}});
  return shaped(
      two, "a list of two numbers from 0 to below 1",
      [&] { return Json::array({value.first, value.second}); },
      [&](const Given& given) {
        const auto items = given.items();
        return items.size() == 2 && assign(value.first, in_range(items[0], Range::below_one)) &&
               assign(value.second, in_range(items[1], Range::below_one));
      });
}

Field duration(milliseconds& value) {
  return shaped(
      duration_shape(), kDurationType, [&] { return duration_json(value); },
      [&](const Given& given) { return assign(value, parse_duration(given)); });
}

Field duration(std::optional<milliseconds>& value) {
  return shaped(
      duration_shape(), kDurationType, [&] { return value ? duration_json(*value) : Json(); },
      [&](const Given& given) { return assign(value, parse_duration(given)); });
}

Field text(std::string& value) {
  return shaped(
      shapes::text(), "text", [&] { return Json(value); },
      [&](const Given& given) { return assign(value, given.text()); });
}

Field optional_text(std::string& value) {
  Field field = text(value);
  field.get = [&] { return value.empty() ? Json() : Json(value); };
  return field;
}

Field tokens(std::vector<NewToken>& value) {
  const Json entry = shapes::record({{"token", shapes::label()}, {"like", shapes::label()}}, "token");
  return shaped(
      shapes::one_or_list_of(shapes::any_of({shapes::label(), entry})),
      "a list of tokens, each a text or {token: TEXT, like: TEXT}",
      [&] {
        Json list = Json::array();
        for (const auto& [token, like] : value)
          list.push_back(like.empty() ? Json(token) : Json{{"token", token}, {"like", like}});
        return list;
      },
      [&](const Given& given) { return assign_list(value, given, new_token); });
}

Field texts(std::vector<std::string>& value) {
  return shaped(
      shapes::one_or_list_of(shapes::label()), "a list of texts", [&] { return Json(value); },
      [&](const Given& given) { return assign_list(value, given, std::mem_fn(&Given::text)); });
}

Field name_set(std::vector<std::string>& value) {
  return shaped(
      shapes::one_or_list_of(shapes::text()), "a list of names", [&] { return Json(value); },
      [&](const Given& given) {
        const bool valid = texts(value).set(given);
        make_set(value);
        return valid;
      });
}

Field text_map(std::map<std::string, std::string>& value) {
  return map_field(
      shapes::map_of(shapes::text()), "a map from names to names",
      [&] { return Json(Json::object_t(value.begin(), value.end())); },
      [&](const Given& given) {
        return given.node.kind == Kind::map &&
               std::ranges::all_of(given.node.items, [&](const YamlNode& item) {
                 return assign(value[item.key], Given{item, given.base}.text());
               });
      });
}

Field json_object(std::string& value) {
  return map_field(
      shapes::map_of(Json::object()), "a map", [&] { return parse_json(value, "a map in the config"); },
      [&](const Given& given) {
        if (given.node.kind == Kind::map) value = typed(given).dump();
        return given.node.kind == Kind::map;
      });
}

Field path(fs::path& value) {
  return shaped(
      shapes::text(), "a path", [&] { return value.empty() ? Json() : Json(value.string()); },
      [&](const Given& given) { return assign(value, given.path()); });
}

Field path(std::optional<fs::path>& value) {
  return shaped(
      shapes::text(), "a path", [&] { return value ? Json(value->string()) : Json(); },
      [&](const Given& given) { return assign(value, given.path()); });
}

Field folder_or_hub_id(std::string& value) {
  return shaped(
      shapes::text(), "a folder or a Hub id", [&] { return value.empty() ? Json() : Json(value); },
      [&](const Given& given) {
        if (!assign(value, given.path())) return false;
        const std::string& name = given.node.text;
        const bool could_be_id = std::isalnum(static_cast<unsigned char>(name[0])) != 0 &&
                                 std::ranges::count(name, '/') <= 1 && !name.ends_with('/');
        std::error_code ignored;
        if (could_be_id && !fs::exists(value, ignored)) value = name;
        return true;
      });
}

Field files(std::vector<std::string>& value) {
  return shaped(
      shapes::one_or_list_of(shapes::text()), "a file, a glob or a list of them",
      [&] { return value.empty() ? Json() : Json(value); },
      [&](const Given& given) {
        return assign_list(value, given, [](const Given& item) -> std::optional<std::string> {
          if (item.node.text.find("://") != std::string::npos || !item.path()) return item.text();
          return item.path()->string();
        });
      });
}

Field modules(ModuleSelector& value, bool offer_all_linear) {
  Json expression = shapes::text();
  expression["not"] = shapes::matching(offer_all_linear ? "^all_linear$" : "^all[-_]linear$");
  if (offer_all_linear) expression["examples"] = Json::array({"all-linear"});
  return shaped(
      shapes::any_of({shapes::list_of(shapes::text()), expression}),
      std::string(offer_all_linear ? "all-linear, " : "") + "a list of names or a regular expression",
      [&] {
        return value.all_linear ? Json("all-linear") : value.regex ? Json(*value.regex) : Json(value.names);
      },
      [=, &value](const Given& given) {
        value = {.all_linear = given.is("all-linear")};
        if (value.all_linear) return offer_all_linear;
        if (given.node.kind == Kind::list) return name_set(value.names).set(given);
        if (given.is("all_linear")) throw InputError("did you mean 'all-linear'?");
        return assign(value.regex, given.text());
      });
}

Field index_set(std::vector<int64_t>& value) {
  return shaped(
      shapes::one_or_list_of(shapes::integer(0)), "a list of whole numbers, 0 or more",
      [&] { return Json(value); },
      [&](const Given& given) {
        const bool valid = assign_indices(value, given);
        make_set(value);
        return valid;
      });
}

Field rank_pattern(std::vector<std::pair<std::string, int64_t>>& value) {
  return pattern(value, "whole numbers, 1 or more", shapes::integer(1),
                 [](const Given& item) { return item.integer(1); });
}

Field alpha_pattern(std::vector<std::pair<std::string, double>>& value) {
  return pattern(value, "numbers above 0", shape_of(Range::positive),
                 [](const Given& item) { return in_range(item, Range::positive); });
}

Field factors(std::vector<std::pair<std::string, double>>& value) {
  return pattern(value, "numbers, 0 or more", shape_of(Range::not_negative),
                 [](const Given& item) { return in_range(item, Range::not_negative); });
}

Field token_indices(TokenIndices& value) {
  const Json ids = shapes::one_or_list_of(shapes::integer(0));
  return map_field(
      shapes::any_of({ids, shapes::map_of(ids)}),
      "a list of token ids, or a map from module names to such lists",
      [&] {
        if (value.by_module.empty()) return Json(value.input_embedding);
        return Json(Json::object_t(value.by_module.begin(), value.by_module.end()));
      },
      [&](const Given& given) {
        value = {};
        if (given.node.kind != Kind::map) return assign_indices(value.input_embedding, given);
        return std::ranges::all_of(given.node.items, [&](const YamlNode& item) {
          value.by_module.emplace_back().first = item.key;
          return assign_indices(value.by_module.back().second, {item, given.base});
        });
      });
}

Field loss_types(std::vector<LossType>& value) {
  Field field = choices(value);
  field.shape = shapes::one_or_list_of(shapes::words(field.words), 1);
  field.get = [get = field.get] { return get().size() == 1 ? get()[0] : get(); };
  field.set = [&value, set = field.set](const Given& given) { return set(given) && !value.empty(); };
  return field;
}

Field trackers(std::vector<Tracker>& value) {
  Field field = choices(value);
  field.set = [&value, set = field.set](const Given& given) {
    const bool valid = set(given);
    make_set(value);
    return valid;
  };
  return field;
}

Field shard_size(ShardSize& value) {
  const Field word = choice(
      {"auto", "node", "all"}, [&] { return static_cast<size_t>(value.kind); },
      [&](size_t index) { value = {static_cast<ShardSize::Kind>(index)}; });
  return shaped(
      shapes::any_of({word.shape, shapes::integer(1)}), "auto, node, all or a number of ranks",
      [=, &value] { return value.kind == ShardSize::Kind::fixed ? Json(value.ranks) : word.get(); },
      [=, &value](const Given& given) {
        value.kind = ShardSize::Kind::fixed;
        return word.set(given) || assign(value.ranks, given.integer(1));
      },
      word.words);
}

Field sweep() {
  return shaped(
      Json{{"type", "object"}}, "a map from keys to lists of values", [] { return Json::object(); },
      [](const Given& given) { return given.node.kind == Kind::map && given.node.items.empty(); });
}

Field checkpoint_choice(CheckpointChoice& value) {
  using enum CheckpointChoice::Kind;
  const Json folder = {{"type", "string"}, {"minLength", 1}};
  return shaped(
      shapes::any_of({shapes::words({"latest", "best"}), shapes::integer(0), folder}),
      "latest, best, a step or a path",
      [&] {
        if (value.kind == unset) return Json();
        if (value.kind == step) return Json(value.step);
        return value.kind == path ? Json(value.path.string()) : Json(value.kind == best ? "best" : "latest");
      },
      [&](const Given& given) {
        value = {given.is("latest") ? latest : given.is("best") ? best : given.number() ? step : path};
        if (value.kind == step) return assign(value.step, given.integer(0));
        return value.kind != path || assign(value.path, given.path());
      });
}

Field choice(const std::vector<std::string>& words, const std::function<size_t()>& get,
             const std::function<void(size_t)>& set) {
  return shaped(
      shapes::words(words),
      fmt::format("{} or {}", fmt::join(words.begin(), words.end() - 1, ", "), words.back()),
      [=] { return words[get()] == "true" ? Json(true) : Json(words[get()]); },
      [=](const Given& given) {
        const auto found = std::ranges::find_if(words, [&](const auto& word) { return given.is(word); });
        if (found != words.end()) set(found - words.begin());
        return found != words.end();
      },
      words);
}

}  // namespace fields
}  // namespace upcast
