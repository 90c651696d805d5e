// Reads a token store: the tokenized examples of one or more sources, end to end. Each source has an HDF5
// file, which prepare.h builds, laid out as in docs/data.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace upcast {

// One source's examples. Identical data at different paths shares one file in the cache, so the names of the
// data's files are kept here instead.
struct SourceStore {
  std::filesystem::path path;
  std::vector<std::string> files;
  std::string fingerprint;  // of the examples' ids, labels and order alone
  std::string name;         // DataSource::name
};

struct StoreRef {
  std::vector<SourceStore> sources;

  std::string fingerprint() const;
};

// "FILE:LINE". A position of -N gives "FILE, record N", for formats that have no useful line numbers.
std::string record_place(const std::string& file, int64_t position);

// For a decoder, `labels` is as long as `ids` and unshifted: position t predicts labels[t + 1].
// For an encoder-decoder, `ids` is the source and `labels` the decoder's targets.
struct Example {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  // A pair has its prompt, the chosen answer and the rejected one, end to end. These are their tokens.
  int64_t prompt = 0;  // a KTO example has one too
  int64_t chosen = 0;  // 0: not a pair
  double label = 0;    // a class, whether a KTO example is desirable, or a reward pair's margin
};

// Holds 8 to 16 bytes an example in memory, and reads tokens on demand. Use it from one thread.
class TokenStore {
 public:
  explicit TokenStore(StoreRef ref);
  TokenStore(TokenStore&&) noexcept;
  TokenStore& operator=(TokenStore&&) noexcept;
  ~TokenStore();

  int64_t size() const { return static_cast<int64_t>(token_counts_.size()); }
  // Per example, the tokens that pass through the model: for an encoder-decoder, source and target together.
  std::span<const int32_t> token_counts() const { return token_counts_; }
  // Per example, the labels that count in the loss; a decoder's first label does not. Only a record that
  // came as input_ids can have none.
  std::span<const int32_t> supervised_counts() const { return supervised_counts_; }

  const std::vector<SourceStore>& sources() const { return ref_.sources; }
  size_t source_of(int64_t index) const;
  int64_t first_of(size_t source) const { return firsts_[source]; }
  int64_t size_of(size_t source) const { return firsts_[source + 1] - firsts_[source]; }

  bool has_pairs() const { return !chosen_counts_.empty(); }
  int64_t prompt_tokens(int64_t index) const { return prompt_counts_.empty() ? 0 : prompt_counts_[index]; }
  // What passes through a model that may have to compute a pair's prompt once for each answer.
  int64_t computed_tokens(int64_t index, bool shares_prompts) const;
  int64_t rejected_tokens(int64_t index) const;

  Example example(int64_t index) const;
  // For KTO: the prompt of one example with the completion of another, cut to data.max_length.
  Example mismatched(int64_t prompt, int64_t completion) const;
  int64_t mismatched_tokens(int64_t prompt, int64_t completion) const;
  // Where the example came from, as record_place() puts it.
  std::string origin(int64_t index) const;

  // Per example, a hash of the record that it came from, which copies of that record share.
  std::vector<int64_t> record_hashes() const;

  // The distinct ids that are looked up in the embedding, ascending. An encoder-decoder's targets count.
  std::vector<int32_t> used_ids() const;
  // The distinct labels that count in the loss, ascending. It reads every label.
  std::vector<int32_t> supervised_ids(bool encoder_decoder) const;
  // The largest id or label.
  int32_t largest_id() const;
  // Throws an InputError, with file and line, unless every id and label is below `rows`.
  void require_vocabulary(int64_t rows) const;

 private:
  struct Datasets;
  void add(const SourceStore& source);

  StoreRef ref_;
  std::vector<Datasets> datasets_;     // of each source
  std::vector<int64_t> firsts_ = {0};  // each source's first example, and then size()
  std::vector<int32_t> token_counts_;
  std::vector<int32_t> supervised_counts_;
  std::vector<int32_t> prompt_counts_;  // empty where the examples have none, like the next
  std::vector<int32_t> chosen_counts_;
};

}  // namespace upcast
