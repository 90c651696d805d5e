// Reads what save_base wrote.
#pragma once

#include <dirent.h>

#include <memory>
#include <string>
#include <vector>

#include "src/formats/hdf5_files.h"
#include "src/formats/tensor_source.h"
#include "src/support/files.h"

namespace upcast {

// It lists the tensors of the original folder. Those that loading rounded are there only as they were loaded.
// A rank's file is opened when it is first read, and every read is checked against checksums.
class SavedBase final : public TensorSource {
 public:
  explicit SavedBase(fs::path folder);

  std::string location() const override { return folder_.string(); }
  const std::vector<TensorInfo>& tensors() const override { return tensors_; }
  const std::string& fingerprint() const { return fingerprint_; }
  const std::string& weights_hash() const { return weights_hash_; }  // BaseIdentity::weights; may be empty

  // The name of the format that loading gave a tensor; empty if the original bytes are here.
  const std::string& loaded_format(const std::string& name) const { return entry(name).loaded_format; }
  int64_t saved_bytes(const std::string& name) const { return entry(name).bytes; }
  // A plain tensor whole, or quantised matrices packed one after another.
  void read_loaded(const std::string& name, int64_t offset, std::span<std::byte> out) const;

 private:
  struct Entry {
    size_t file = 0;
    int64_t bytes = 0;
    std::string loaded_format;
  };
  const Entry& entry(const std::string& name) const { return entries_[&info(name) - tensors_.data()]; }
  void read_range(size_t index, int64_t offset, std::span<std::byte> out) const override;
  fs::path file_path(size_t rank) const;

  fs::path folder_;
  std::unique_ptr<DIR, int (*)(DIR*)> held_folder_;
  std::string fingerprint_;
  std::string weights_hash_;
  std::vector<TensorInfo> tensors_;
  std::vector<Entry> entries_;
  Hdf5Files files_;
};

}  // namespace upcast
