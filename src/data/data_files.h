// The files that data.train and data.eval name.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "src/data/python.h"

namespace upcast {

struct DataFile {
  std::string path;
  std::string stamp;  // changes whenever the file is written or replaced
  std::string hash;   // of its contents
  bool by_glob = false;

  // Whether it is no longer the file that was hashed.
  bool has_changed() const;
};

// `patterns` are the files, globs or hf:// addresses of the setting `key`. A glob passes over the files of
// `evaluation`, and copies of them.
std::vector<DataFile> find_data_files(Python& python, const std::string& key,
                                      const std::vector<std::string>& patterns,
                                      const std::vector<DataFile>& evaluation = {});

}  // namespace upcast
