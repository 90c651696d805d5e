// Flattens a config file and the command line into values by dotted key.
#pragma once

#include "src/config/schema.h"

namespace upcast {

inline constexpr const char* kCommandLine = "command line";

// An entry of `sweep`. Its name is a key, an entry of a key that is a map, or a section.
struct SweptKey {
  std::string name;
  Assignment list;
};

class Collector {
 public:
  explicit Collector(const std::vector<Key>& keys) : keys_(keys) {}
  Assignments assignments;
  std::vector<SweptKey> sweep;
  std::vector<std::string> problems;

  void add_file(const fs::path& file);
  void add_override(const std::string& text);
  // Gives the swept key one of its values, in place of any that the file has.
  void choose(const SweptKey& swept, size_t index);

 private:
  void add(const std::string& name, const YamlNode& value);
  void add_to_map(const std::string& name, const std::string& entry, YamlNode value,
                  const std::string& origin);
  void add_to_sweep(const std::string& name, const YamlNode& value, const std::string& origin);

  const std::vector<Key>& keys_;
  std::string file_;    // empty unless a file is being read
  std::string origin_;  // of the values that come from elsewhere
  fs::path base_;
};

}  // namespace upcast
