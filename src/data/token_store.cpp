#include "src/data/token_store.h"

#include <algorithm>
#include <stdexcept>

#include "src/formats/hdf5.h"
#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

constexpr int64_t kFormatVersion = 1;

// Sequences of different lengths, end to end. Sequence i is values[offsets[i], offsets[i + 1]).
struct Ragged {
  Hdf5Dataset values;
  Hdf5Dataset offsets;

  std::vector<int32_t> read(int64_t index) const {
    const auto bounds = offsets.read<int64_t>(index, 2);
    if (bounds[0] < 0 || bounds[0] > bounds[1] || bounds[1] > values.size()) {
      throw InputError("The offsets of example {} are out of range.", index);
    }
    return values.read<int32_t>(bounds[0], bounds[1] - bounds[0]);
  }
};

std::vector<int32_t> read_whole(const Hdf5File& file, const std::string& name) {
  const Hdf5Dataset dataset = file.dataset(name);
  return dataset.read<int32_t>(0, dataset.size());
}

// Sets the entry of `seen` for each label, but for those at the ascending places `skipped`.
void mark_labels(const Hdf5Dataset& labels, const std::vector<int64_t>& skipped, std::vector<bool>& seen) {
  constexpr int64_t kChunk = 1 << 20;
  auto skip = skipped.begin();
  for (int64_t first = 0; first < labels.size(); first += kChunk) {
    std::vector<int32_t> chunk = labels.read<int32_t>(first, std::min(kChunk, labels.size() - first));
    for (; skip != skipped.end() && *skip < first + std::ssize(chunk); ++skip) chunk.at(*skip - first) = -1;
    for (const int32_t label : chunk) {
      if (label >= 0) seen.at(label) = true;
    }
  }
}

// Calls `read`, and reports any InputError as a damaged store, which the next run of the command rebuilds.
template <class Read>
auto reading(const SourceStore& source, Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError("The token store in {} is damaged. Run the command again, and it is rebuilt. {}",
                     source.path.parent_path().string(), error.what());
  }
}

}  // namespace

struct TokenStore::Datasets {
  Hdf5File file;
  Ragged ids{file.dataset("ids"), file.dataset("id_offsets")};
  Ragged labels{file.dataset("labels"), file.dataset("label_offsets")};
  std::optional<Hdf5Dataset> example_labels;
  int64_t max_length = 0;  // KTO's
};

std::string record_place(const std::string& file, int64_t position) {
  return position > 0 ? fmt::format("{}:{}", file, position) : fmt::format("{}, record {}", file, -position);
}

std::string StoreRef::fingerprint() const {
  if (sources.size() == 1) return sources.front().fingerprint;
  Hasher hasher;
  for (const SourceStore& source : sources) hasher.add(source.fingerprint);
  return hasher.hex();
}

TokenStore::TokenStore(StoreRef ref) : ref_(std::move(ref)) {
  for (const SourceStore& source : ref_.sources) {
    if (!std::filesystem::exists(source.path.parent_path())) {
      throw InputError(
          "This rank cannot see the token store {}. Set cache_dir to a folder that all nodes share.",
          source.path.string());
    }
    reading(source, [&] { add(source); });
  }
}

void TokenStore::add(const SourceStore& source) {
  const Hdf5File file = Hdf5File::open(source.path);
  if (file.integers_attribute("format_version") != std::vector{kFormatVersion}) {
    throw InputError("Its format is not version {}.", kFormatVersion);
  }
  Datasets& datasets = datasets_.emplace_back(Datasets{file});
  const auto append = [&](std::vector<int32_t>& counts, const char* name) {
    const std::vector<int32_t> more = read_whole(file, name);
    counts.insert(counts.end(), more.begin(), more.end());
    if (counts.size() != token_counts_.size()) throw InputError("Its arrays differ in length.");
  };
  append(token_counts_, "token_counts");
  append(supervised_counts_, "supervised_counts");
  if (file.contains("prompt_counts")) append(prompt_counts_, "prompt_counts");
  if (file.contains("chosen_counts")) append(chosen_counts_, "chosen_counts");
  for (const char* name : {"classes", "margins"}) {
    if (file.contains(name)) datasets.example_labels = file.dataset(name);
  }
  if (!prompt_counts_.empty() && !has_pairs())
    datasets.max_length = file.integers_attribute("max_length").at(0);
  firsts_.push_back(size());
}

TokenStore::TokenStore(TokenStore&&) noexcept = default;
TokenStore& TokenStore::operator=(TokenStore&&) noexcept = default;
TokenStore::~TokenStore() = default;

size_t TokenStore::source_of(int64_t index) const {
  if (index < 0 || index >= size())
    throw std::out_of_range(fmt::format("No example {} of {}", index, size()));
  return std::ranges::upper_bound(firsts_, index) - firsts_.begin() - 1;
}

int64_t TokenStore::computed_tokens(int64_t index, bool shares_prompts) const {
  return token_counts_[index] + (has_pairs() && !shares_prompts ? prompt_counts_[index] : 0);
}

int64_t TokenStore::rejected_tokens(int64_t index) const {
  return has_pairs() ? token_counts_[index] - prompt_counts_[index] - chosen_counts_[index] : 0;
}

Example TokenStore::example(int64_t index) const {
  const size_t source = source_of(index);
  const int64_t own = index - firsts_[source];
  const Datasets& datasets = datasets_[source];
  return reading(ref_.sources[source], [&] {
    const std::optional<Hdf5Dataset>& labels = datasets.example_labels;
    return Example{datasets.ids.read(own), datasets.labels.read(own), prompt_tokens(index),
                   has_pairs() ? chosen_counts_[index] : 0, labels ? labels->read<double>(own, 1)[0] : 0};
  });
}

Example TokenStore::mismatched(int64_t prompt, int64_t completion) const {
  Example result = example(prompt);
  const Example other = example(completion);
  if (std::ssize(result.ids) == result.prompt) {  // an encoder-decoder's
    result.labels = other.labels;
    return result;
  }
  const int64_t count = mismatched_tokens(prompt, completion) - result.prompt;
  for (const auto field : {&Example::ids, &Example::labels}) {
    (result.*field).resize(result.prompt);
    std::copy_n((other.*field).begin() + other.prompt, count, std::back_inserter(result.*field));
  }
  return result;
}

int64_t TokenStore::mismatched_tokens(int64_t prompt, int64_t completion) const {
  return std::min(datasets_.front().max_length,
                  prompt_tokens(prompt) + token_counts_[completion] - prompt_tokens(completion));
}

std::string TokenStore::origin(int64_t index) const {
  const size_t source = source_of(index);
  const auto entry = [&](const char* name) {
    return datasets_[source].file.dataset(name).read<int64_t>(index - firsts_[source], 1)[0];
  };
  return record_place(ref_.sources[source].files.at(entry("sources")), entry("positions"));
}

std::vector<int64_t> TokenStore::record_hashes() const {
  std::vector<int64_t> hashes;
  for (size_t source = 0; source < datasets_.size(); ++source) {
    reading(ref_.sources[source], [&] {
      std::ranges::copy(datasets_[source].file.dataset("record_hashes").read<int64_t>(0, size_of(source)),
                        std::back_inserter(hashes));
    });
  }
  return hashes;
}

std::vector<int32_t> TokenStore::used_ids() const {
  std::vector<int32_t> ids;
  for (size_t source = 0; source < datasets_.size(); ++source) {
    reading(ref_.sources[source], [&] {
      std::ranges::set_union(std::exchange(ids, {}), read_whole(datasets_[source].file, "used_ids"),
                             std::back_inserter(ids));
    });
  }
  return ids;
}

std::vector<int32_t> TokenStore::supervised_ids(bool encoder_decoder) const {
  std::vector<bool> seen(int64_t{largest_id()} + 1);
  for (size_t source = 0; source < datasets_.size(); ++source) {
    reading(ref_.sources[source], [&] {
      const Ragged& labels = datasets_[source].labels;
      mark_labels(labels.values, labels.offsets.read<int64_t>(0, encoder_decoder ? 0 : size_of(source)),
                  seen);
    });
  }
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < std::ssize(seen); ++id) {
    if (seen[id]) ids.push_back(id);
  }
  return ids;
}

int32_t TokenStore::largest_id() const {
  int64_t largest = 0;
  for (size_t source = 0; source < datasets_.size(); ++source) {
    reading(ref_.sources[source], [&] {
      largest = std::max(largest, datasets_[source].file.integers_attribute("largest_id").at(0));
    });
  }
  return static_cast<int32_t>(largest);
}

void TokenStore::require_vocabulary(int64_t rows) const {
  if (largest_id() < rows) return;
  for (int64_t index = 0; index < size(); ++index) {
    const Example found = example(index);
    for (const auto& [field, values] : {std::pair{"input_ids", &found.ids}, {"labels", &found.labels}}) {
      const auto beyond = std::ranges::find_if(*values, [&](int32_t id) { return id >= rows; });
      if (beyond == values->end()) continue;
      throw InputError(
          "{}: the field '{}' holds the token id {}, and the vocabulary has {} tokens. Tokenize with this "
          "model's tokenizer, or add the tokens through model.tokenizer or model.new_tokens.",
          origin(index), field, *beyond, rows);
    }
  }
}

}  // namespace upcast
