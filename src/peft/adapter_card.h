// An adapter's README.md: code that loads it, what servers make of it, and how it was trained.
#pragma once

#include <string>

#include "src/peft/peft_folder.h"
#include "src/peft/published_base.h"

namespace upcast {

// `folder` is looked at for a tokenizer and a generation config.
std::string adapter_card(const fs::path& folder, const PeftExport& contents, const PublishedBase& base);

// `value` as a Python literal that is also safe within Markdown and HTML.
std::string python_literal(const Json& value);

}  // namespace upcast
