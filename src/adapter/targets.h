// Which modules and parameters the adapter's settings select, by PEFT's rules.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "src/config/config.h"

namespace upcast {

class Targets {
 public:
  explicit Targets(const AdapterConfig& config);

  // A model asks once for each of its modules and parameters. `in_all_linear` is false for heads and tables.
  bool adapts_module(const std::string& module, bool in_all_linear);
  bool adapts_parameter(const std::string& parameter);
  // Whether modules_to_save names the module, or one that contains it. adapter.type=full saves them all.
  bool saves(const std::string& module);

  // Whether it does so only by the end of a word, as "norm" names "input_layernorm". PEFT 0.22 no longer
  // does.
  bool saves_loosely(const std::string& module) const;
  // Call it once the model is built. The outermost modules that one entry of modules_to_save names.
  std::set<std::string> saved_by(const std::string& pattern) const;

  int64_t rank(const std::string& name) const;
  double alpha(const std::string& name) const;

  const std::vector<std::string>& adapted_modules() const { return adapted_; }
  // Call it once the model is built. Returns a message for each name in the settings that matches nothing.
  std::vector<std::string> unmatched() const;

 private:
  class Patterns;

  AdapterConfig config_;
  std::shared_ptr<Patterns> patterns_;

  std::vector<std::string> modules_;
  std::vector<std::string> parameters_;
  std::vector<std::string> saveable_;
  std::vector<std::string> adapted_;
};

// Whether `name` is `pattern`, or ends with it after a dot.
bool matches_suffix(std::string_view name, std::string_view pattern);
// What follows the last dot.
std::string leaf_name(const std::string& name);
// What comes before it.
std::string parent_name(const std::string& name);

}  // namespace upcast
