#include "src/config/sweep.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <regex>

#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

constexpr size_t kMostMembers = 128;
constexpr size_t kLongestName = 100;

// The keys of the schema that the sweep gives values to, in its order. Adds to `problems`.
std::vector<std::string> keys_swept(const Collector& collected, const std::vector<Key>& keys,
                                    std::vector<std::string>& problems) {
  std::vector<std::string> names;
  for (const SweptKey& swept : collected.sweep) {
    Collector alone(keys);
    for (size_t i = 0; i < swept.list.value.items.size() && alone.problems.empty(); ++i)
      alone.choose(swept, i);
    std::ranges::move(alone.problems, std::back_inserter(problems));
    for (const auto& [key, unused] : alone.assignments) {
      const bool is_whole = lies_under(key, swept.name);  // and not one entry of a map
      const auto given = collected.assignments.find(key);
      const bool is_known = std::ranges::count(names, key) > 0;
      const auto refuse = [&, &name = key](std::string_view why) {
        problems.push_back(
            fmt::format("{}: sweep: {} cannot be swept, because {}.", swept.list.origin, name, why));
      };
      if (const auto why = why_not_swept(key)) {
        refuse(*why);
      } else if (is_whole && is_known) {
        refuse("another entry of the sweep sets it too");
      } else if (is_whole && given != collected.assignments.end() && given->second.origin == kCommandLine) {
        refuse(fmt::format(
            "the command line sets it. Give its values as 'sweep.{}=[...]', or add sweep= for a single run",
            swept.name));
      }
      if (!is_known) names.push_back(key);
    }
  }
  return names;
}

size_t count_members(const std::vector<SweptKey>& sweep) {
  size_t count = 1;
  for (const SweptKey& swept : sweep) {
    count *= swept.list.value.items.size();
    if (count <= kMostMembers) continue;
    throw InputError("{}: sweep has more combinations than the limit of {}. Split it into several sweeps",
                     swept.list.origin, kMostMembers);
  }
  return count;
}

// A path is known by its file's stem, and a data source by its name, its weight and its limit.
std::string words_of(const Json& value) {
  if (value.is_string()) {
    const fs::path path = value.get<std::string>();
    return path.is_absolute() ? path.stem().string() : path.string();
  }
  if (!value.is_structured()) return value.is_null() ? "none" : value.dump();
  if (value.contains("path") && value.contains("name")) {
    std::string source = value["name"].get<std::string>();
    for (const char* key : {"weight", "limit"}) {
      if (value.contains(key)) source += fmt::format("-{}", value[key].get<double>());
    }
    return source;
  }
  std::vector<std::string> words;
  for (const auto& item : value.items())
    words.push_back((value.is_object() ? item.key() + "-" : "") + words_of(item.value()));
  return words.empty() ? "none" : fmt::to_string(fmt::join(words, "+"));
}

// "learning_rate-0.0001_r-8".
std::string name_for(const Json& values) {
  static const std::regex unsafe("[^A-Za-z0-9_.+-]+");
  std::vector<std::string> parts;
  for (const auto& [key, value] : values.items())
    parts.push_back(key.substr(key.rfind('.') + 1) + "-" + words_of(value).substr(0, kLongestName));
  return std::regex_replace(fmt::to_string(fmt::join(parts, "_")), unsafe, "-");
}

// A hash tells apart the names that are cut short, or alike. So the order of the values decides no name.
std::vector<std::string> distinct_names(const std::vector<Json>& members) {
  std::vector<std::string> plain;
  std::ranges::transform(members, std::back_inserter(plain), name_for);
  std::vector<std::string> names = plain;
  for (size_t i = 0; i < names.size(); ++i) {
    if (plain[i].size() >= kLongestName || std::ranges::count(plain, plain[i]) > 1)
      names[i] = plain[i].substr(0, kLongestName) + "-" + hash_hex(members[i].dump()).substr(0, 8);
  }
  return names;
}

void move_into(Config& member, const std::string& name) {
  for (const auto& [folder, usual] :
       {std::pair{&member.merge.output, "merged"}, {&member.export_adapter.output, "adapter"}})
    *folder = *folder == member.output / usual ? member.output / name / usual : *folder / name;
  member.output /= name;
}

}  // namespace

std::optional<std::string> why_not_swept(const std::string& key) {
  if (lies_under(key, "model")) return "the members share one base. Run a sweep for each";
  if (lies_under(key, "parallel")) return "the members share one job";
  if (key == "output" || key.ends_with(".output")) return "each member gets a folder of its own in it";
  return std::nullopt;
}

Config expand_sweep(const Collector& collected, const std::vector<Key>& keys, const ResolveConfig& resolve) {
  const size_t count = count_members(collected.sweep);
  std::vector<std::string> problems = collected.problems;
  std::vector<std::string> swept_keys = keys_swept(collected, keys, problems);
  raise_problems(problems);
  if (swept_keys.empty()) throw InputError("{}: sweep sets no key", collected.sweep.front().list.origin);
  std::ranges::sort(swept_keys, {}, [&](const std::string& key) { return find_key(keys, key); });

  Config whole;
  std::vector<Json> combinations;
  for (size_t index = 0; index < count; ++index) {
    Collector own = collected;
    for (size_t stride = count; const SweptKey& swept : collected.sweep) {
      stride /= swept.list.value.items.size();
      own.choose(swept, index / stride % swept.list.value.items.size());
    }
    Config member = resolve(own);
    if (index == 0) whole = member;

    const std::vector<Key> its_keys = schema(member);
    Json values = Json::object();
    for (const std::string& key : swept_keys) values[key] = find_key(its_keys, key)->field.get();
    if (std::ranges::count(combinations, values) > 0) {
      throw InputError("{}: sweep has two members with the same values, {}. List each value once",
                       collected.sweep.front().list.origin, brief(values));
    }
    combinations.push_back(std::move(values));
    whole.members.push_back(std::move(member));
  }
  for (size_t index = 0; const std::string& name : distinct_names(combinations))
    move_into(whole.members[index++], name);
  return whole;
}

}  // namespace upcast
