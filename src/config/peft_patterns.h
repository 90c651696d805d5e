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
  saved,       // modules_to_save, where it keeps adapters out of what is saved
};

// Messages name `key`, unless it is empty.
Pattern peft_pattern(PatternUse use, const std::string& text, const std::string& key = "");

namespace fields {

// `field`, whose text, listed texts or keys must be such patterns. Listed whole names are not patterns.
Field of_patterns(Field field, PatternUse use);

}  // namespace fields
}  // namespace upcast
