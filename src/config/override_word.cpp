#include "src/config/override_word.h"

#include "src/config/yaml.h"
#include "src/support/printable.h"

namespace upcast {

std::string override_word(std::string_view key, const std::string& text) {
  return shell_word(std::string(key) + "=" + yaml_text(text));
}

}  // namespace upcast
