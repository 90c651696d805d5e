#include "src/config/sources.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "src/config/limits.h"
#include "src/config/shapes.h"
#include "src/support/error.h"
#include "src/support/suggest.h"

namespace upcast {
namespace {

using Kind = YamlNode::Kind;

constexpr size_t kMostSources = 256;  // each keeps a file open on every rank
constexpr size_t kLongestName = 100;

// A source's own keys. The fields refer to `source` and `weight`.
std::vector<std::pair<std::string, Field>> source_keys(DataSource& source, double& weight) {
  using namespace fields;
  return {{"path", files(source.files)},
          {"name", text(source.name)},
          {"columns", text_map(source.columns)},
          {"ignore", name_set(source.ignore)},
          {"weight", between(number(weight, Range::positive), 1e-9, 1e9)},
          {"limit", count(source.limit)}};
}

Json sources_shape(bool takes_weights) {
  DataSource source;
  double weight = 0;
  Json properties;
  for (const auto& [name, field] : source_keys(source, weight)) {
    if (name == "weight" && !takes_weights) continue;
    properties[name] = {{"description", fmt::format("Value: {}.", field.type)}};
    properties[name].update(name == "path" ? field.shape : shapes::or_null(field.shape));
  }
  const Json file = {{"type", "string"}, {"minLength", 1}};
  return shapes::one_or_list_of(shapes::any_of({file, shapes::record(properties, "path")}));
}

DataSource read_source(const Given& given, size_t number, bool takes_weight) {
  DataSource source;
  if (given.node.kind != Kind::map) {
    if (given.node.kind == Kind::scalar && fields::files(source.files).set(given)) return source;
    throw InputError("entry {} must be a file, or a map with a path; found {}", number,
                     given.node.describe());
  }
  double weight = 0;
  const auto keys = source_keys(source, weight);
  for (const YamlNode& item : given.node.items) {
    const auto key = std::ranges::find(keys, item.key, &std::pair<std::string, Field>::first);
    if (key == keys.end()) {
      const auto names = keys | std::views::keys;
      throw InputError("entry {} has the unknown key {}. A source takes {}.{}", number, brief(item.key),
                       fmt::join(names, ", "), did_you_mean(item.key, {names.begin(), names.end()}));
    }
    if (item.kind != Kind::null && !key->second.set({item, given.base})) {
      throw InputError("the {} of entry {} must be {}; found {}", item.key, number, key->second.type,
                       item.describe());
    }
  }
  if (source.files.empty()) throw InputError("entry {} has no path", number);
  if (source.name.size() > kLongestName)
    throw InputError("the name of entry {} is over the limit of {} bytes", number, kLongestName);
  if (weight > 0 && !takes_weight)
    throw InputError("entry {} has a weight, but an evaluation takes every example once. Remove it", number);
  if (weight > 0) source.weight = weight;
  return source;
}

// The parts of a path that could name it, from the best: a file's name without its endings, and then its
// folders. A Hub dataset's own name comes before all of them.
std::vector<std::string> name_candidates(const std::string& file) {
  std::vector<std::string> parts;
  for (const fs::path& part : fs::path(file).relative_path()) parts.push_back(part.string());
  constexpr size_t kDatasetName = 3;  // hf:, datasets, the owner
  std::vector<std::string> names;
  if (file.starts_with("hf://") && parts.size() > kDatasetName)
    names.push_back(parts[kDatasetName].substr(0, parts[kDatasetName].find_first_of("@?")));
  if (!parts.empty()) parts.back() = parts.back().substr(0, parts.back().find('.'));
  names.insert(names.end(), parts.rbegin(), parts.rend());
  std::erase_if(names, [](const std::string& name) {
    return name.empty() || name.size() > kLongestName || name.find_first_of("*?[{") != std::string::npos;
  });
  return names;
}

// A source without a name takes the first of its candidates that no other source could take or has.
void name_sources(std::vector<DataSource>& sources) {
  // With these, eval_NAME_loss or eval_NAME_token_accuracy would be another figure.
  const std::set<std::string> reserved = {"end", "nll"};
  std::set<std::string> taken = reserved;
  std::multiset<std::string> offered;
  for (const DataSource& source : sources) {
    if (source.name.empty()) {
      const std::vector<std::string> names = name_candidates(source.files.front());
      for (const std::string& name : std::set(names.begin(), names.end())) offered.insert(name);
    } else if (reserved.contains(source.name)) {
      throw InputError("the name {} is part of a metric's name. Choose another", brief(source.name));
    } else if (!taken.insert(source.name).second) {
      throw InputError("two sources have the name {}", brief(source.name));
    }
  }
  for (size_t index = 0; index < sources.size(); ++index) {
    std::string& name = sources[index].name;
    if (!name.empty()) continue;
    for (const std::string& candidate : name_candidates(sources[index].files.front())) {
      if (name.empty() && offered.count(candidate) == 1 && taken.insert(candidate).second) name = candidate;
    }
    for (size_t number = index + 1; name.empty(); ++number) {
      if (const std::string numbered = fmt::format("source{}", number); taken.insert(numbered).second)
        name = numbered;
    }
  }
}

bool read_sources(std::vector<DataSource>& sources, const Given& given, bool takes_weights) {
  sources.clear();
  const std::vector<Given> entries = given.items();
  if (entries.empty()) return true;
  if (std::ranges::none_of(entries, [](const Given& entry) { return entry.node.kind == Kind::map; }))
    return fields::files(sources.emplace_back().files).set(given);
  if (entries.size() > kMostSources)
    throw InputError("{} sources are over the limit of {}", entries.size(), kMostSources);
  for (const Given& entry : entries) sources.push_back(read_source(entry, sources.size() + 1, takes_weights));
  name_sources(sources);
  return true;
}

Json sources_json(const std::vector<DataSource>& sources) {
  if (sources.empty()) return {};
  if (sources.front().name.empty()) return sources.front().files;
  Json list = Json::array();
  for (const DataSource& source : sources) {
    Json entry = {{"path", source.files.size() == 1 ? Json(source.files.front()) : Json(source.files)},
                  {"name", source.name}};
    if (!source.columns.empty()) entry["columns"] = source.columns;
    if (!source.ignore.empty()) entry["ignore"] = source.ignore;
    if (source.weight) entry["weight"] = *source.weight;
    if (source.limit) entry["limit"] = *source.limit;
    list.push_back(std::move(entry));
  }
  return list;
}

}  // namespace

std::vector<std::string> files_of(std::span<const DataSource> sources) {
  std::vector<std::string> files;
  for (const DataSource& source : sources)
    files.insert(files.end(), source.files.begin(), source.files.end());
  return files;
}

std::vector<double> shares_of(std::span<const DataSource> sources) {
  if (sources.size() < 2 ||
      std::ranges::none_of(sources, [](const DataSource& source) { return source.weight.has_value(); }))
    return {};
  double total = 0;
  for (const DataSource& source : sources) total += source.weight.value_or(1);
  std::vector<double> shares(sources.size());
  std::ranges::transform(sources, shares.begin(),
                         [&](const DataSource& source) { return source.weight.value_or(1) / total; });
  return shares;
}

std::vector<double> recorded_shares(const Json& value) {
  std::vector<DataSource> sources;
  for (const Json& entry : value) {
    DataSource& source = sources.emplace_back();
    if (entry.contains("weight")) source.weight = entry["weight"].get<double>();
  }
  return shares_of(sources);
}

namespace fields {

Field sources(std::vector<DataSource>& value) {
  return shaped(
      sources_shape(/*takes_weights=*/true),
      "a file, a glob, or a list of those and of {path, name, columns, ignore, weight, limit}",
      [&] { return sources_json(value); },
      [&](const Given& given) { return read_sources(value, given, /*takes_weights=*/true); });
}

Field sources_or_fraction(EvalData& value) {
  const Json fraction = shapes::number({{"exclusiveMinimum", 0}, {"exclusiveMaximum", 1}});
  return shaped(
      shapes::any_of({sources_shape(/*takes_weights=*/false), fraction}),
      "as data.train but without weights, or a fraction between 0 and 1",
      [&] { return value.fraction ? Json(*value.fraction) : sources_json(value.sources); },
      [&](const Given& given) {
        value = {.fraction = given.number()};
        return value.fraction ? *value.fraction > 0 && *value.fraction < 1
                              : read_sources(value.sources, given, /*takes_weights=*/false);
      });
}

}  // namespace fields
}  // namespace upcast
