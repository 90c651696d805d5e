#include "src/formats/hdf5_files.h"

namespace upcast {

Hdf5File Hdf5Files::operator[](size_t number) const {
  constexpr size_t kMaxOpen = 64;
  const std::scoped_lock lock(mutex_);
  if (const auto found = open_.find(number); found != open_.end()) return found->second;
  if (open_.size() == kMaxOpen) open_.clear();
  return open_.emplace(number, Hdf5File::open(path_of_(number))).first->second;
}

void Hdf5Files::close() const {
  const std::scoped_lock lock(mutex_);
  open_.clear();
}

}  // namespace upcast
