// The regular expressions that PEFT builds from an adapter's settings.
#pragma once

#include <string>

#include "src/config/fields.h"
#include "src/support/pattern.h"

namespace upcast {

enum class PatternUse {
  whole_name,  // target_modules and exclude_modules
  name_end,    // rank_pattern and alpha_pattern
  layers,      // layers_pattern; the last group is the layer's number
  saved,       // modules_to_save, as PEFT uses it to exclude those modules from adaptation
  anywhere,    // optimizer.rate_multipliers
};

// Compiles `text` as PEFT would for `use`. Error messages start with `key`, unless it is empty.
Pattern peft_pattern(PatternUse use, const std::string& text, const std::string& key = "");

namespace fields {

// Wraps `field` so that its string, list items or map keys must compile as such patterns. A list under
// `whole_name` is exempt, because PEFT takes its items as plain names.
Field of_patterns(Field field, PatternUse use);

}  // namespace fields
}  // namespace upcast
