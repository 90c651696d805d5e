#include "src/config/peft_patterns.h"

#include "src/config/shapes.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr size_t kMaxBytes = 20'000;
constexpr size_t kMaxPatterns = 5'000;

std::string expression(PatternUse use, const std::string& text) {
  if (use == PatternUse::name_end) return R"((.*\.)?()" + text + ")$";
  if (use == PatternUse::layers) return R"(.*?\.(?:)" + text + R"()\.(\d+)\.)";
  if (use == PatternUse::saved) return R"((^|.*\.))" + text + R"(($|\..*))";
  if (use == PatternUse::anywhere) return ".*?(?:" + text + ")";
  return text;
}

void check_patterns(const Json& value, PatternUse use) {
  if (use == PatternUse::whole_name && value.is_array()) return;
  if (value.size() > kMaxPatterns)
    throw InputError("{} patterns are over the limit of {}", value.size(), kMaxPatterns);
  for (const auto& item : value.items())
    peft_pattern(use, value.is_object() ? item.key() : item.value().get<std::string>());
}

}  // namespace

Pattern peft_pattern(PatternUse use, const std::string& text, const std::string& key) {
  std::string label = (key.empty() ? "" : key + ": ") + yaml_from_json(text).describe();
  if (text.size() > kMaxBytes) {
    throw InputError("{} has {} bytes, and a regular expression has a limit of {}", label, text.size(),
                     kMaxBytes);
  }
  const auto extent = use == PatternUse::whole_name ? Pattern::Extent::whole : Pattern::Extent::start;
  return {expression(use, text), extent, std::move(label)};
}

Field fields::of_patterns(Field field, PatternUse use) {
  if (!field.shape.is_null() && field.get().empty())
    field.shape = shapes::any_of({field.shape, shapes::matching("^$")});
  field.set = [use, get = field.get, set = field.set](const Given& given) {
    // PEFT treats an empty string as no pattern.
    if (given.is("") && get().empty()) return true;
    if (!set(given)) return false;
    check_patterns(get(), use);
    return true;
  };
  return field;
}

}  // namespace upcast
