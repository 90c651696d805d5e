#include "src/base/save_base.h"

#include <algorithm>

#include "src/base/loader.h"
#include "src/base/saved_format.h"
#include "src/formats/hdf5.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// One tensor of the source, on its way into a file.
struct Item {
  const TensorInfo* info = nullptr;
  const Weight* changed = nullptr;  // a weight that declares it, if loading rounds it
  int64_t bytes = 0;
  int rank = 0;
};

// Plain weights are saved whole, whatever slices they were declared in, and quantised ones matrix by matrix.
Weight saved_part(const BaseLayout& layout, const Weight& declared, int64_t index) {
  WeightRequest request = declared.request;
  if (!declared.format.has_scales() && !declared.stored->format.has_scales()) {
    request = {request.name, request.shape};
  }
  if (request.expert >= 0) request.expert = index;
  request.first_row = 0;
  request.row_count = -1;
  return layout.resolve(request);
}

std::vector<Item> deal_tensors(const BaseLayout& layout, int ranks) {
  std::map<std::string, const Weight*> changed;
  for (const Weight& weight : layout.weights()) {
    if (weight.changed_at_load()) changed.emplace(weight.stored->data.name, &weight);
  }
  std::vector<Item> items;
  std::vector<int64_t> dealt(ranks);
  for (const TensorInfo& info : layout.source().tensors().tensors()) {
    Item item{.info = &info, .bytes = info.bytes()};
    if (const auto found = changed.find(info.name); found != changed.end()) {
      item.changed = found->second;
      const Weight part = saved_part(layout, *item.changed, 0);
      item.bytes = part.bytes * (part.request.expert >= 0 ? part.stored->matrices() : 1);
    }
    item.rank = static_cast<int>(std::ranges::min_element(dealt) - dealt.begin());
    dealt[item.rank] += item.bytes;
    items.push_back(item);
  }
  return items;
}

void write_item(Hdf5File& file, const BaseLayout& layout, Loader& loader, const Item& item) {
  const std::string& name = item.info->name;
  Hdf5Dataset data = file.create_dataset("tensors/" + name, at::kByte, item.bytes);
  WeightReader reader = loader.host_reader();
  const int64_t part_bytes = item.changed != nullptr ? saved_part(layout, *item.changed, 0).bytes : 0;
  std::vector<int64_t> checksums;
  std::vector<std::byte> piece;
  for (int64_t at = 0; at < item.bytes; at += saved_format::kPieceBytes) {
    piece.resize(std::min(saved_format::kPieceBytes, item.bytes - at));
    if (item.changed == nullptr) layout.source().tensors().read(name, at, piece);
    for (int64_t done = 0; item.changed != nullptr && done < std::ssize(piece);) {
      const int64_t within = (at + done) % part_bytes;
      const int64_t count = std::min(part_bytes - within, std::ssize(piece) - done);
      reader.read(saved_part(layout, *item.changed, (at + done) / part_bytes), within,
                  std::span(piece).subspan(done, count));
      done += count;
    }
    data.write(at, piece);
    checksums.push_back(saved_format::checksum(piece));
  }
  file.create_dataset("checksums/" + name, at::kLong, std::ssize(checksums))
      .write(0, std::as_bytes(std::span(checksums)));
}

Json identity(const BaseLayout& layout, const BaseIdentity& base) {
  return {{"format_version", saved_format::kFormatVersion},
          {"fingerprint", base.sampled},
          {"weights", base.weights},
          {"storage", choice_name(layout.storage())}};
}

// A manifest need not have the hash of the weights.
bool already_saved(const fs::path& folder, const Json& identity) {
  if (!has_saved_base(folder)) return false;
  const Json manifest = read_json(folder / saved_format::kManifest, saved_format::kMaxManifestBytes);
  for (const auto& [key, value] : identity.items()) {
    if (manifest.value(key, value) != value) return false;
  }
  return true;
}

void write_manifest(const fs::path& folder, Json manifest, const std::vector<Item>& items, int files) {
  manifest["config"] = hash_file(folder / "config.json");
  manifest["files"] = files;
  Json& tensors = manifest["tensors"] = Json::array();
  for (const Item& item : items) {
    tensors.push_back({{"name", item.info->name},
                       {"dtype", dtype_name(item.info->dtype)},
                       {"shape", item.info->shape},
                       {"file", item.rank},
                       {"bytes", item.bytes}});
    if (item.changed != nullptr) tensors.back()["loaded_as"] = item.changed->format.name();
  }
  write_file(folder / saved_format::kManifest, manifest.dump() + "\n");
}

void commit(DraftFolder& draft, const fs::path& folder) {
  if (has_saved_base(folder))
    info("The base that was saved before is now in {}", set_aside(folder, "earlier").string());
  draft.commit();
}

// False if the file system cannot.
bool link_base(const fs::path& saved, const fs::path& folder) {
  DraftFolder draft(folder);
  std::error_code error;
  fs::copy(saved, draft.path(), fs::copy_options::recursive | fs::copy_options::create_hard_links, error);
  if (!error) commit(draft, folder);
  return !error;
}

}  // namespace

bool has_saved_base(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / saved_format::kManifest, ignored);
}

bool saved_base_serves(const fs::path& folder, const std::optional<BaseIdentity>& base, Storage storage,
                       bool needs_original) {
  const Json manifest = read_json(folder / saved_format::kManifest, saved_format::kMaxManifestBytes);
  if (base && manifest.value("fingerprint", Json()) != base->sampled) return false;
  const auto holds = [&](Storage held) {
    return manifest.value("storage", Json()) == std::string(choice_name(held));
  };
  if (!holds(storage) && !holds(Storage::automatic)) return false;
  const auto is_rounded = [](const Json& tensor) { return tensor.contains("loaded_as"); };
  const Json tensors = manifest.value("tensors", Json::array());
  return !needs_original || std::none_of(tensors.begin(), tensors.end(), is_rounded);
}

void save_base(dist::Job& job, at::Device device, const kernels::Kernels& kernels, const BaseLayout& layout,
               const fs::path& folder, const BaseIdentity& base, const fs::path& sibling) {
  const dist::Job::LongWork long_work(job, "saving the base");
  std::optional<DraftFolder> draft;
  if (job.rank() == 0 && !already_saved(folder, identity(layout, base))) {
    if (fs::exists(folder) && !has_saved_base(folder) &&
        !(fs::is_directory(folder) && fs::is_empty(folder))) {
      throw InputError(
          "{} already exists and Upcast did not write it, so it is left alone. Move it away, or set "
          "checkpoint.save_base=false",
          folder.string());
    }
    if (!sibling.empty() && already_saved(sibling, identity(layout, base)) && link_base(sibling, folder)) {
      info("Its saved base is linked to that in {}", sibling.string());
    } else {
      draft.emplace(folder);
    }
  }
  const fs::path draft_path = job.broadcast(draft ? draft->path().string() : "");
  if (draft_path.empty()) return;

  const std::vector<Item> items = deal_tensors(layout, job.size());
  int64_t bytes = 0;
  Loader loader(layout, device, kernels);
  Hdf5File file = Hdf5File::create(draft_path / saved_format::file_name(job.rank()));
  for (const Item& item : items) {
    bytes += item.bytes;
    if (item.rank == job.rank() && item.bytes > 0) write_item(file, layout, loader, item);
  }
  file.finish();
  job.barrier();
  if (draft) {
    const fs::path& source = layout.source().folder();
    copy_side_files(source, draft_path, /*with_tokenizer=*/true);
    copy_contents(source / "config.json", draft_path / "config.json");
    write_manifest(draft_path, identity(layout, base), items, job.size());
    commit(*draft, folder);
    info("Saved the base ({}) in {}", human_bytes(bytes), folder.string());
  }
  job.barrier();
}

}  // namespace upcast
