// A numbered set of HDF5 files, one for each rank that wrote, of which a reader needs only some.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "src/formats/hdf5.h"

namespace upcast {

// Opens each on first use, from any thread. It keeps only some open, because the files of a thousand ranks
// would use up the file descriptors.
class Hdf5Files {
 public:
  explicit Hdf5Files(std::function<std::filesystem::path(size_t)> path_of) : path_of_(std::move(path_of)) {}

  Hdf5File operator[](size_t number) const;
  void close() const;

 private:
  std::function<std::filesystem::path(size_t)> path_of_;
  mutable std::mutex mutex_;
  mutable std::map<size_t, Hdf5File> open_;
};

}  // namespace upcast
